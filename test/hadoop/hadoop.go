// Package hadoop runs a real HDFS for tests and benchmarks: Hadoop's MiniDFSCluster, in one JVM.
// It needs a JDK (17 or later) and Maven, which fetches Hadoop on first use.
package hadoop

import (
	"bufio"
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
)

var buildOnce = sync.OnceValues(Build)

// Mode is the shape of a cluster.
type Mode string

// The modes.
const (
	// Plain is one NameNode, with simple authentication.
	Plain Mode = "plain"
	// HA is two NameNodes of the name service "minidfs". The first starts as the active one.
	HA Mode = "ha"
	// Kerberos is one NameNode and a KDC that knows the users alice and bob. It also serves HTTPS.
	Kerberos Mode = "kerberos"
)

// Options describe a cluster. The zero value is a Plain one on loopback, with one DataNode.
type Options struct {
	Mode Mode
	// Bind is the IPv4 address on which every daemon listens, and by which it is known. No DNS is needed.
	Bind      string
	DataNodes int
	// Properties go to the daemons, and into the clients' hdfs-site.xml.
	Properties map[string]string
	// Benchmark leaves the JVM's optimising compiler on. Tests use less CPU without it.
	Benchmark bool
}

// Cluster is a running HDFS. Its commands act as the superuser, hdfs, and take absolute paths.
type Cluster struct {
	options   Options
	home      string
	addresses []map[string]string // by NameNode, then scheme

	mu       sync.Mutex
	commands io.Writer
	answers  *bufio.Reader
}

// Start returns once the cluster serves. It stops at the end of the test, or when this process dies.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	options.Mode, options.Bind = cmp.Or(options.Mode, Plain), cmp.Or(options.Bind, "127.0.0.1")
	c := &Cluster{options: options, home: t.TempDir()}
	c.writeHosts(t)
	c.writeCertificate(t)
	c.launch(t)

	args := []string{"start", options.Bind, hostName(options.Bind), string(options.Mode), strconv.Itoa(cmp.Or(options.DataNodes, 1))}
	for name, value := range options.Properties {
		args = append(args, name+"="+value)
	}
	c.run(t, args...)
	c.findNameNode(t, 0)
	if options.Mode == HA {
		c.findNameNode(t, 1)
	}
	return c
}

func (c *Cluster) launch(t testing.TB) {
	t.Helper()
	java := need.Program(t, "java")
	classPath, err := buildOnce()
	if err != nil {
		need.Missing(t, "Hadoop, from Maven: "+err.Error())
	}
	args := []string{
		"-XX:-UsePerfData",
		"-Djdk.net.hosts.file=hosts", "-Djava.net.preferIPv4Stack=true", "-Djava.io.tmpdir=" + c.home,
		"--add-opens=java.base/java.lang=ALL-UNNAMED", "--add-opens=java.security.jgss/sun.security.krb5=ALL-UNNAMED",
		// The verifier is slow, and loads optional libraries that are never run.
		"-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote",
	}
	if !c.options.Benchmark {
		args = append(args, "-Xmx768m", "-Xmn128m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
	}
	args = append(args, "-cp", c.home+":"+classPath, "Launcher")
	c.write(t, "log4j.properties", []byte("log4j.rootLogger=ERROR,out\n"+
		"log4j.appender.out=org.apache.log4j.ConsoleAppender\n"+
		"log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"))

	log, err := os.Create(filepath.Join(c.home, "log"))
	require.NoError(t, err)
	defer log.Close()
	cmd := exec.Command(java, args...)
	cmd.Dir, cmd.Stderr = c.home, log
	cmd.Env = append(os.Environ(), "LC_ALL=C.UTF-8") // File names are UTF-8.
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = stdin.Close()
		_ = cmd.Wait()
		if t.Failed() {
			text := c.read(t, "log")
			t.Logf("the end of Hadoop's log:\n%s", text[max(len(text)-6000, 0):])
		}
	})
	c.commands, c.answers = stdin, bufio.NewReader(stdout)
}

// hostName returns the name for the daemons' principals. Clients look up an address's name before they ask for a
// ticket.
func hostName(address string) string {
	if names, _ := net.LookupAddr(address); len(names) > 0 {
		return strings.ToLower(strings.TrimSuffix(names[0], "."))
	}
	return address
}

// writeHosts writes a hosts file that replaces DNS. It maps the bind address to itself, so that Hadoop gives clients no
// other name.
func (c *Cluster) writeHosts(t testing.TB) {
	t.Helper()
	machine, err := os.Hostname()
	require.NoError(t, err)
	c.write(t, "hosts", fmt.Appendf(nil, "%[1]s %[1]s %[2]s\n127.0.0.1 localhost\n", c.options.Bind, machine))
}

func (c *Cluster) writeCertificate(t testing.TB) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "minidfs"},
		IPAddresses: []net.IP{net.ParseIP(c.options.Bind)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(24 * time.Hour),
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	c.write(t, "ca.crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))
	c.write(t, "tls.key", private)
}

func (c *Cluster) findNameNode(t testing.TB, index int) {
	t.Helper()
	ports := strings.Fields(c.run(t, "addresses", strconv.Itoa(index)))
	byScheme := map[string]string{}
	for i, scheme := range []string{"hdfs", "webhdfs", "swebhdfs"} {
		byScheme[scheme] = net.JoinHostPort(c.options.Bind, ports[i])
	}
	c.addresses = append(c.addresses, byScheme)
	c.warmWebHDFS(t, byScheme["webhdfs"])
}

// warmWebHDFS makes the first request, which on a busy machine takes longer than a source waits.
func (c *Cluster) warmWebHDFS(t testing.TB, address string) {
	t.Helper()
	identity := "user.name=hdfs"
	if c.options.Mode == Kerberos {
		identity = "delegation=" + c.DelegationToken(t)
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get("http://" + address + "/webhdfs/v1/?op=GETFILESTATUS&" + identity)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
}

func (c *Cluster) run(t testing.TB, words ...string) string {
	t.Helper()
	escaped := make([]string, len(words))
	for i, word := range words {
		escaped[i] = url.QueryEscape(word)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := fmt.Fprintln(c.commands, strings.Join(escaped, " "))
	require.NoError(t, err, "Hadoop has exited")
	line, err := c.answers.ReadString('\n')
	require.NoError(t, err, "Hadoop has exited")
	status, answer, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
	answer, err = url.QueryUnescape(answer)
	require.NoError(t, err)
	require.Equal(t, "ok", status, "%q: %s", words, answer)
	return answer
}

func (c *Cluster) write(t testing.TB, name string, data []byte) {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(c.home, name), data, 0o600))
}

func (c *Cluster) read(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(c.home, name))
	require.NoError(t, err)
	return data
}

// Address is the host and port on which a NameNode, 0 or 1, serves scheme: hdfs, webhdfs or swebhdfs.
func (c *Cluster) Address(scheme string, nameNode int) string {
	return c.addresses[nameNode][scheme]
}

// URI names path on this cluster. In HA mode it can be read only with Secret's XML.
func (c *Cluster) URI(scheme, path string) string {
	host := c.Address(scheme, 0)
	if c.options.Mode == HA {
		host = "minidfs"
	}
	return (&url.URL{Scheme: scheme, Host: host, Path: path}).String()
}

// Secret is the data of the Secret with which user reads this cluster.
func (c *Cluster) Secret(t testing.TB, user string) map[string][]byte {
	t.Helper()
	secret := map[string][]byte{
		"core-site.xml": c.read(t, "client-core-site.xml"),
		"hdfs-site.xml": c.read(t, "client-hdfs-site.xml"),
	}
	if c.options.Mode != Kerberos {
		secret["HADOOP_USER_NAME"] = []byte(user)
		return secret
	}
	secret["principal"] = []byte(user + "@EXAMPLE.COM")
	secret["keytab"] = c.read(t, user+".keytab")
	secret["krb5.conf"] = c.read(t, "krb5.conf")
	secret["ca.crt"] = c.read(t, "ca.crt")
	return secret
}
