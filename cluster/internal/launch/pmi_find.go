package launch

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/cluster/internal/launch/pmi"
)

// oneHost matches a PMI_process_mapping whose blocks, each (first host, hosts, ranks on each),
// are all on host 0.
var oneHost = regexp.MustCompile(`^\(vector(,\(0,1,[0-9]+\))+\)$`)

func fromPMI(ctx context.Context) (Place, error) {
	connect := dialPMI
	if isSet("PMI_FD") {
		connect = inheritPMI
	}
	client, place, err := connect(ctx)
	if err != nil {
		return Place{}, err
	}
	var mapping string
	err = client.Init(ctx)
	if err == nil {
		mapping, err = client.Get(ctx, "PMI_process_mapping")
		if errors.Is(err, pmi.ErrRefused) {
			err = nil // A launcher need not provide the mapping.
		}
	}
	if err != nil {
		client.Close()
		return Place{}, err
	}
	place.OneHost = oneHost.MatchString(mapping)
	place.Store = &pmiStore{client: client, rank: place.Rank, size: place.Size}
	return place, nil
}

func inheritPMI(context.Context) (*pmi.Client, Place, error) {
	place, err := rankAndSize("PMI_RANK", "PMI_SIZE")
	if err != nil {
		return nil, Place{}, err
	}
	fd, err := number("PMI_FD", 0, math.MaxInt32)
	if err != nil {
		return nil, Place{}, err
	}
	// A rank's child has the variable without the descriptor, and may have opened something
	// else by that number. What Go opens is close-on-exec, and what was inherited is not.
	flags, flagsErr := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	kind, kindErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if flagsErr != nil || kindErr != nil || flags&unix.FD_CLOEXEC != 0 || kind != unix.SOCK_STREAM {
		const cure = "whatever runs between the launcher and the program must pass it on"
		return nil, Place{}, fmt.Errorf("PMI_FD is %d, which is no socket that this process inherited: %s", fd, cure)
	}
	// FileConn duplicates the descriptor with close-on-exec. The original is closed, so no child inherits it.
	file := os.NewFile(uintptr(fd), "PMI_FD")
	defer file.Close()
	socket, err := net.FileConn(file)
	if err != nil {
		return nil, Place{}, err
	}
	return pmi.NewClient(socket), place, nil
}

func dialPMI(ctx context.Context) (*pmi.Client, Place, error) {
	server, err := address("PMI_PORT")
	if err != nil {
		return nil, Place{}, err
	}
	id, err := number("PMI_ID", 0, math.MaxInt32)
	if err != nil {
		return nil, Place{}, err
	}
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", server)
	if err != nil {
		return nil, Place{}, fmt.Errorf("PMI_PORT: %w", err)
	}
	client := pmi.NewClient(socket)
	rank, size, err := client.Introduce(ctx, id)
	if err == nil {
		err = checkPlace(rank, size)
	}
	if err != nil {
		client.Close()
		return nil, Place{}, err
	}
	return client, Place{Rank: rank, Size: size}, nil
}
