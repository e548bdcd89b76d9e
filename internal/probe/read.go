package probe

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const fuseMagic = 0x65735546

// Read checks the items at some paths, and returns what is wrong with each, by name. That is "" for a good one.
func Read(seed string, paths []string) map[string]string {
	findings := map[string]string{}
	for _, path := range paths {
		name := filepath.Base(path)
		if name == Archive {
			path = filepath.Join(path, member)
		}
		findings[name] = ""
		var filesystem unix.Statfs_t
		if err := check(path, contents(seed, name)); err != nil {
			findings[name] = err.Error()
		} else if name == Streamed && unix.Statfs(path, &filesystem) == nil && filesystem.Type != fuseMagic {
			findings[name] = NotStreamed
		}
	}
	return findings
}

func check(path string, want []byte) error {
	got, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%s has other bytes than were served", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	// This is how a shared library is loaded, which a noexec mount or SELinux can forbid.
	mapped, err := unix.Mmap(int(file.Fd()), 0, len(want), unix.PROT_READ|unix.PROT_EXEC, unix.MAP_PRIVATE)
	if err != nil {
		return fmt.Errorf("%s cannot be mapped as a program: %w", path, err)
	}
	if unix.Access(path, unix.W_OK) == nil {
		err = fmt.Errorf("%s is writable", path)
	}
	return errors.Join(err, unix.Munmap(mapped))
}
