// Command reference prints docs/reference.md, from the CRDs and the chart's values.yaml. hack/generate runs it.
package main

import (
	"fmt"
	"log"
	"os"
	"strings"

	"go.yaml.in/yaml/v3"
)

const preface = "# Reference\n\n" +
	"`make generate` writes this page from the API's types and the chart's `values.yaml`. " +
	"[Using a JobCache](jobcache.md) has the labels, annotations and variables of pods.\n"

func main() {
	fmt.Print(preface)
	for _, plural := range []string{"jobcaches", "sharedjobcaches", "cacheentries", "nodecaches"} {
		var definition crd
		load("config/crd/bases/jobcache.dev_"+plural+".yaml", &definition)
		definition.print()
	}
	var values yaml.Node
	load("charts/jobcache/values.yaml", &values)
	fmt.Print("\n## Chart values\n\nA value with no note is as in a pod's spec or metadata.\n\n" +
		"| Value | Default | Meaning |\n| --- | --- | --- |\n")
	printValues("", values.Content[0])
}

func load(path string, into any) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = yaml.Unmarshal(data, into)
	}
	if err != nil {
		log.Fatalf("%s: %v", path, err)
	}
}

func printRow(cells ...string) {
	for _, cell := range cells {
		fmt.Printf("| %s ", strings.ReplaceAll(oneLine(cell), "|", `\|`))
	}
	fmt.Println("|")
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// prose escapes a comment, so that Markdown does not read the asterisks of a glob as emphasis.
func prose(comment string) string { return strings.ReplaceAll(comment, "*", `\*`) }

func code(text string) string { return "`" + text + "`" }
