// Package results defines the benchmarks' result files, and writes, reads and renders them.
//
// format.go has the JSON format, file.go writes a file safely, and read.go reads one back. series.go groups
// the results into cases and series. html.go and the page_ files turn those into an HTML page, whose charts
// package chart lays out. Package compare compares two files.
package results
