package main

func Example() {
	main()
	// Output:
	// 200 OK: 5 bytes, 1 times weft
	// 200 OK: 25000000 bytes, 5000000 times weft
}
