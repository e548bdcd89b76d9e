// Package session holds what every command of the plugin needs: a client, output streams and a clock.
package session

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/rest"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// Format is the value of --output. The empty Format is human-readable text.
type Format string

// The machine-readable formats.
const (
	JSON Format = "json"
	YAML Format = "yaml"
)

func (f *Format) String() string { return string(*f) }

// Type implements pflag.Value.
func (*Format) Type() string { return "json|yaml" }

// Set implements pflag.Value.
func (f *Format) Set(value string) error {
	*f = Format(strings.ToLower(value))
	if *f != JSON && *f != YAML {
		return errors.New("use json or yaml")
	}
	return nil
}

// Session is one run of one command.
type Session struct {
	genericiooptions.IOStreams
	// Config and Client are nil for a command that needs no cluster.
	Config    *rest.Config
	Client    client.Client
	Namespace string
	Format    Format
	Clock     clock.Clock
}

// JobCache reads a JobCache in the session's namespace.
func (s *Session) JobCache(ctx context.Context, name string) (*v1alpha1.JobCache, error) {
	jc := &v1alpha1.JobCache{}
	err := s.Client.Get(ctx, client.ObjectKey{Namespace: s.Namespace, Name: name}, jc)
	if apierrors.IsNotFound(err) {
		err = fmt.Errorf("there is no JobCache %q in namespace %q; `kubectl get jc` lists them", name, s.Namespace)
	}
	return jc, err
}

// Pause waits on the session's clock.
func (s *Session) Pause(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-s.Clock.After(length):
		return nil
	}
}

// Print writes value as JSON or YAML if --output asks for that, and otherwise calls writeText.
func (s *Session) Print(value any, writeText func(io.Writer)) error {
	var data []byte
	var err error
	switch s.Format {
	case JSON:
		data, err = json.MarshalIndent(value, "", "    ")
		data = append(data, '\n')
	case YAML:
		data, err = yaml.Marshal(value)
	default:
		data = []byte(Render(writeText))
	}
	if err == nil {
		_, err = s.Out.Write(data)
	}
	return err
}

// Render returns what write writes, with its tabs lined up as columns.
func Render(write func(io.Writer)) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	write(table)
	_ = table.Flush() // Writing to a strings.Builder cannot fail.
	return text.String()
}

// Row writes one line of cells. It replaces control characters, because the text may come from another tenant and must
// not control the user's terminal.
func Row(out io.Writer, cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = strings.Map(func(r rune) rune {
			if unicode.IsControl(r) {
				return ' '
			}
			return r
		}, fmt.Sprint(cell))
	}
	for len(texts) > 0 && texts[len(texts)-1] == "" {
		texts = texts[:len(texts)-1]
	}
	fmt.Fprintln(out, strings.Join(texts, "\t"))
}

// Bytes formats a size, such as "1.5 GiB".
func Bytes(size int64) string { return humanize.IBytes(uint64(max(size, 0))) }

// Count formats a number with the singular or plural of a noun.
func Count(number int, one, many string) string {
	if number == 1 {
		return "1 " + one
	}
	return fmt.Sprint(number, " ", many)
}

// Explain rewords the errors that any command can get, so that they say what to do.
func Explain(err error) error {
	if meta.IsNoMatchError(err) {
		return errors.New("this cluster has no JobCache API; install the chart, or choose another --context")
	}
	return err
}

// NeedsClusterRights explains a Forbidden error from a command that is meant for cluster operators.
func NeedsClusterRights(command string, err error) error {
	if apierrors.IsForbidden(err) {
		return fmt.Errorf("%s needs cluster rights; `kubectl jobcache status NAME` does not: %w", command, err)
	}
	return err
}
