package main

import (
	"log"
	"regexp"
	"slices"

	"go.yaml.in/yaml/v3"
)

var commentMark = regexp.MustCompile(`(?m)^#`)

// printValues gives each value the comment above its key. A group has a row only if it has a comment.
func printValues(prefix string, group *yaml.Node) {
	for pair := range slices.Chunk(group.Content, 2) {
		key, value := pair[0], pair[1]
		name, meaning := prefix+key.Value, prose(commentMark.ReplaceAllString(key.HeadComment, ""))
		if value.Kind != yaml.MappingNode || value.Style == yaml.FlowStyle || key.Value == "resources" {
			printRow(code(name), code(inline(value)), meaning)
			continue
		}
		if meaning != "" {
			printRow(code(name), "", meaning)
		}
		printValues(name+".", value)
	}
}

func inline(value *yaml.Node) string {
	if value.Kind != yaml.ScalarNode {
		value.Style = yaml.FlowStyle
	}
	text, err := yaml.Marshal(value)
	if err != nil {
		log.Fatal(err)
	}
	return oneLine(string(text))
}
