package tcp

func disablePacing(int) {}
