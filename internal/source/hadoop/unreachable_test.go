package hadoop_test

import (
	"sync"
	"testing"

	"github.com/jobcache/jobcache/internal/fault"
)

func TestUnreachableNameNode(t *testing.T) {
	t.Parallel()
	for _, scheme := range []string{"hdfs", "webhdfs", "swebhdfs"} {
		assertRefusal(t, scheme+"://"+deadAddress(t)+"/file", nil, fault.SourceUnavailable, "is up")
		assertRefusal(t, scheme+"://"+listen(t, "127.0.0.2").Addr().String()+"/file", nil, fault.AddressDenied, "127.0.0.2")
	}
}

// The listener accepts nothing, so a connection is made and never answered.
func TestSilentNameNode(t *testing.T) {
	t.Parallel()
	silent := listen(t, "127.0.0.1").Addr().String()
	var waits sync.WaitGroup
	for _, scheme := range []string{"hdfs", "webhdfs", "swebhdfs"} {
		waits.Go(func() { assertRefusal(t, scheme+"://"+silent+"/file", nil, fault.SourceUnavailable, "is up") })
	}
	waits.Wait()
}
