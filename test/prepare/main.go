// Command prepare downloads what the tests in the sandbox need, since the sandbox has no route out.
package main

import (
	"errors"
	"log"

	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/hub"
)

func main() {
	_, hadoopErr := hadoop.Build()
	_, hubErr := hub.DownloadModel()
	if err := errors.Join(hadoopErr, hubErr); err != nil {
		log.Fatal(err)
	}
}
