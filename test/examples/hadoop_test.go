//go:build examples

package examples

import (
	"testing"

	"github.com/stretchr/testify/assert"
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestHadoop(t *testing.T) {
	u := newUser(t)
	hdfs := hadoop.Start(t, hadoop.Options{Bind: sandbox.Address})
	dir := u.checkOut("hadoop", map[string]string{"namenode:8020": hdfs.Address("hdfs", 0), "eclipse-temurin:17-jre": image})

	run(t, dir+"/package", dir+"/myapp")
	hdfs.Upload(t, dir+"/myapp", "/myapp")
	u.kubectl("apply", "-f", dir+"/wordcount.yaml")
	u.WaitComplete(t, &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: u.ns, Name: "wordcount"}})

	assert.ElementsMatch(t, promised(t, dir), lines(u.kubectl("logs", "--selector", "job-name=wordcount")))
}
