package v1alpha1

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// maxNodeInName leaves room, in an object's name, for a dot and a key.
const maxNodeInName = 220

// CacheEntryName is the name of the CacheEntry for a key on a node.
func CacheEntryName(nodeName, key string) string {
	if len(nodeName) > maxNodeInName {
		digest := sha256.Sum256([]byte(nodeName))
		nodeName = fmt.Sprintf("%x", digest[:16])
	}
	return nodeName + "." + key
}

// CacheEntryKey is the key in a CacheEntry's name.
func CacheEntryKey(name string) string {
	return name[strings.LastIndexByte(name, '.')+1:]
}
