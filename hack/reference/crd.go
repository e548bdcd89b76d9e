package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// standard gives the types of the fields that Kubernetes defines and documents, so that their subfields are left out.
var standard = map[string]string{
	"conditions": "list of Condition", "nodeSelector": "LabelSelector", "tolerations": "list of Toleration",
}

type crd struct {
	Spec struct {
		Group, Scope string
		Names        struct {
			Kind       string
			ShortNames []string `yaml:"shortNames"`
		}
		Versions []struct {
			Name   string
			Schema struct {
				Root schema `yaml:"openAPIV3Schema"`
			}
		}
	}
}

type schema struct {
	Description, Type string
	Default           yaml.Node
	Required, Enum    []string
	Properties        map[string]schema
	Items             *schema
	Minimum, Maximum  string
	MaxItems          string `yaml:"maxItems"`
	MaxLength         string `yaml:"maxLength"`
	IntOrString       bool   `yaml:"x-kubernetes-int-or-string"`
}

func (c *crd) print() {
	for _, version := range c.Spec.Versions {
		root := version.Schema.Root
		fmt.Printf("\n## %s\n\n%s\n\nAPI version `%s/%s`, scope %s, short name `%s`.\n",
			c.Spec.Names.Kind, oneLine(prose(root.Description)),
			c.Spec.Group, version.Name, c.Spec.Scope, strings.Join(c.Spec.Names.ShortNames, "`, `"))
		for _, part := range []string{"spec", "status"} {
			fmt.Printf("\n| Field of `%s` | Type | Meaning |\n| --- | --- | --- |\n", part)
			printFields("", root.Properties[part])
		}
	}
}

func printFields(prefix string, object schema) {
	for _, name := range slices.Sorted(maps.Keys(object.Properties)) {
		field := object.Properties[name]
		if kind, ok := standard[name]; ok {
			printRow(code(prefix+name), kind, prose(field.Description))
			continue
		}
		printRow(code(prefix+name), field.summary(slices.Contains(object.Required, name)), prose(field.Description))
		printFields(prefix+name+".", field)
		if field.Items != nil {
			printFields(prefix+name+"[].", *field.Items)
		}
	}
}

// summary returns the field's type, and the limits that the schema puts on it.
func (s *schema) summary(required bool) string {
	parts := []string{s.Type}
	switch {
	case s.IntOrString:
		parts[0] = "quantity"
	case s.Items != nil:
		parts[0] = "list of " + s.Items.Type + "s"
	case len(s.Enum) > 0:
		parts[0] = code(strings.Join(s.Enum, "` or `"))
	}
	if required {
		parts = append(parts, "required")
	}
	for _, rule := range [][2]string{
		{"default `%s`", s.Default.Value}, {"at least %s", s.Minimum}, {"at most %s", s.Maximum},
		{"at most %s", s.MaxItems}, {"at most %s characters", s.MaxLength},
	} {
		if rule[1] != "" {
			parts = append(parts, fmt.Sprintf(rule[0], rule[1]))
		}
	}
	return strings.Join(parts, ", ")
}
