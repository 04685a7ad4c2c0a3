package launch

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/config/hostname"
)

const openMPISize = "OMPI_COMM_WORLD_SIZE"

func fromEnvironment(context.Context) (Place, error) {
	rank, size := "WEFT_RANK", "WEFT_SIZE"
	switch {
	case isSet(rank):
	case !isSet(size) && isSet(openMPISize):
		rank, size = "OMPI_COMM_WORLD_RANK", openMPISize
	case isSet("JOB_COMPLETION_INDEX"):
		rank = "JOB_COMPLETION_INDEX"
	}
	if err := require("WEFT_RENDEZVOUS", size, rank); err != nil {
		return Place{}, err
	}
	place, err := rankAndSize(rank, size)
	if err != nil {
		return Place{}, err
	}
	place.Rendezvous, err = address("WEFT_RENDEZVOUS")
	return place, err
}

func fromTorchrun(context.Context) (Place, error) {
	if err := require("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"); err != nil {
		return Place{}, err
	}
	place, err := rankAndSize("RANK", "WORLD_SIZE")
	if err != nil {
		return Place{}, err
	}
	port, err := number("MASTER_PORT", 1, math.MaxUint16)
	if err != nil {
		return Place{}, err
	}
	// TORCHELASTIC_RESTART_COUNT is no part of the id, since each host's agent counts only its own failures.
	place.Run = os.Getenv("TORCHELASTIC_RUN_ID")
	place.BorrowedPort = os.Getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
	if place.BorrowedPort {
		port++
		if port > math.MaxUint16 {
			const why = "torchrun holds MASTER_PORT itself, and there is no next port for rank 0: choose a lower one"
			return Place{}, errors.New(why)
		}
	}
	host := strings.Trim(os.Getenv("MASTER_ADDR"), "[]")
	place.OneHost = os.Getenv("LOCAL_WORLD_SIZE") == strconv.Itoa(place.Size)
	place.NamedByEachHost = !place.OneHost
	if place.OneHost {
		host = "127.0.0.1" // MASTER_ADDR may be the host's public name even if all ranks are local.
	} else if !hostname.Valid(host) {
		const format = "MASTER_ADDR is %.300q, and must be a host's name or address, with no port"
		return Place{}, fmt.Errorf(format, os.Getenv("MASTER_ADDR"))
	}
	place.Rendezvous = net.JoinHostPort(host, strconv.Itoa(port))
	return place, nil
}

// require returns an error that names those of the variables that are not set, if any.
func require(variables ...string) error {
	missing := slices.DeleteFunc(slices.Clone(variables), isSet)
	if len(missing) == 0 {
		return nil
	}
	all := strings.Join(variables, ", ")
	return fmt.Errorf("%s must be set too, since a job needs all of %s", strings.Join(missing, " and "), all)
}

func rankAndSize(rankVariable, sizeVariable string) (Place, error) {
	size, err := number(sizeVariable, 1, maxSize)
	if err != nil {
		return Place{}, err
	}
	rank, err := number(rankVariable, 0, size-1)
	if err != nil {
		return Place{}, fmt.Errorf("%w, as %s is %d", err, sizeVariable, size)
	}
	return Place{Rank: rank, Size: size}, nil
}

func number(variable string, least, most int) (int, error) {
	text := os.Getenv(variable)
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("%s is %.64q, and must be a number from %d to %d", variable, text, least, most)
	}
	return n, nil
}

func address(variable string) (string, error) {
	text := os.Getenv(variable)
	host, port, _ := net.SplitHostPort(text) // Both are empty after an error.
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || !hostname.Valid(host) {
		return "", fmt.Errorf("%s is %.300q, and must be host:port, with a port from 1 to 65535", variable, text)
	}
	return text, nil
}
