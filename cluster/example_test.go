package cluster_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
)

// These examples run with any number of ranks. Their output is that of a job of one.

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func ExampleJoin() {
	ctx := context.Background()
	job, err := cluster.Join(ctx, cluster.Config{})
	check(err)
	defer job.Close()

	check(job.Barrier(ctx))
	fmt.Println("rank", job.Rank(), "of", job.Size())
	// Output: rank 0 of 1
}

// Every other rank reports to rank 0.
func ExampleJob_Endpoint() {
	ctx := context.Background()
	job, err := cluster.Join(ctx, cluster.Config{})
	check(err)
	defer job.Close()

	if job.Rank() != 0 {
		ep, err := job.Endpoint(ctx, 0)
		check(err)
		check(ep.Send(ctx, 1, weft.Bytes([]byte("ready"))))
		return
	}
	buf := make([]byte, 64)
	for range job.Size() - 1 {
		st, err := job.Node().Recv(ctx, weft.Match{Tag: 1}, weft.Bytes(buf))
		check(err)
		rank, _ := job.RankOf(st.Peer)
		fmt.Printf("rank %d is %s\n", rank, buf[:st.Len])
	}
	fmt.Println("all are ready")
	// Output: all are ready
}

func ExampleJob_Broadcast() {
	ctx := context.Background()
	job, err := cluster.Join(ctx, cluster.Config{})
	check(err)
	defer job.Close()

	seed := make([]byte, 4)
	if job.Rank() == 0 {
		copy(seed, "a7f3")
	}
	check(job.Broadcast(ctx, 0, weft.Bytes(seed)))
	fmt.Printf("%s\n", seed)
	// Output: a7f3
}

func ExampleJob_AllGather() {
	ctx := context.Background()
	job, err := cluster.Join(ctx, cluster.Config{})
	check(err)
	defer job.Close()

	cards := make([]byte, job.Size())
	cards[job.Rank()] = 8
	check(job.AllGather(ctx, weft.Bytes(cards)))
	fmt.Printf("%d\n", cards)
	// Output: [8]
}

// Each rank greets the next, with a signal that says when the greeting is there.
func ExampleJob_Allocate() {
	ctx := context.Background()
	job, err := cluster.Join(ctx, cluster.Config{})
	check(err)
	defer job.Close()
	region, err := job.Allocate(ctx, 13)
	check(err)
	defer region.Close()

	next := (job.Rank() + 1) % job.Size()
	check(region.PutSignal(ctx, next, 8, weft.Bytes([]byte("hello")), weft.Signal{Offset: 0, Value: 1}))
	_, err = region.WaitUntil(ctx, 0, weft.Condition{Is: weft.Equal, Value: 1})
	check(err)
	fmt.Printf("%s\n", region.Bytes()[8:])
	check(job.Barrier(ctx))
	// Output: hello
}
