package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBandwidth(t *testing.T) {
	for text, want := range map[string]int64{
		"": 0, "0": 0, "Unlimited": 0, "500Mi": 500 << 20, "500 MiB/s": 500 << 20, "1.5G": 1.5e9, "2000000": 2e6,
	} {
		got, err := parseBandwidth(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"500", "50%", "500Mb", "10Gbit", "1Gbps", "fast", "-1Mi"} {
		_, err := parseBandwidth(text)
		assert.ErrorContains(t, err, "such as 500Mi", text)
	}
}
