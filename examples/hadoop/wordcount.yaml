apiVersion: jobcache.dev/v1alpha1
kind: JobCache
metadata:
  name: wordcount
spec:
  baseURI: hdfs://namenode:8020/
  workingDirLinks: true
  files:
    - uri: /myapp/lookup.dat#lookup
    - uri: /myapp/mylib.jar
      classpath: true
  archives:
    - uri: /myapp/map.zip
    - uri: /myapp/mytar.tar
    - uri: /myapp/mytgz.tgz
    - uri: /myapp/mytargz.tar.gz
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wordcount
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 2
  template:
    metadata:
      labels:
        jobcache.dev/use: wordcount
    spec:
      restartPolicy: Never
      containers:
        - name: task
          image: eclipse-temurin:17-jre
          workingDir: /tmp
          command: [java, WordCount]
