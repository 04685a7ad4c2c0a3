package tcp

func unpace(int) {}
