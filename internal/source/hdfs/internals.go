package hdfs

import (
	"net/http"
	"reflect"

	"github.com/colinmarc/hdfs/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// This file uses four private fields of the library, for which it has no options. If a new version
// renames one, every call fails, so nothing slips past the address guard.

// cloneClient returns a client that shares only its NameNode connection with client. It has its own caches,
// which the library does not lock, and reaches DataNodes and the KMS only as it is told here.
func cloneClient(client *hdfs.Client, dialDataNode dialFunc, kms *http.Client) *hdfs.Client {
	clone := new(hdfs.Client)
	reflect.ValueOf(clone).Elem().Set(reflect.ValueOf(client).Elem())
	field(clone, "options").Addr().Interface().(*hdfs.ClientOptions).DatanodeDialFunc = dialDataNode
	field(clone, "http").Set(reflect.ValueOf(kms))
	return clone
}

// truncateBlocks makes the file's located blocks stop at end. The library asks a DataNode for all the rest
// of a block, and a short range would have it send megabytes in vain.
func truncateBlocks(file *hdfs.FileReader, end uint64) {
	blocks := field(file, "blocks")
	for i := range blocks.Len() {
		located := blocks.Index(i).Interface().(proto.Message).ProtoReflect()
		fields := located.Descriptor().Fields()
		start, block := located.Get(fields.ByName("offset")).Uint(), located.Mutable(fields.ByName("b")).Message()
		size := block.Descriptor().Fields().ByName("numBytes")
		if start < end && end-start < block.Get(size).Uint() {
			block.Set(size, protoreflect.ValueOfUint64(end-start))
		}
	}
}

// execute makes a call that the library has no method for, on its connection to the NameNode.
func execute(client *hdfs.Client, method string, request, response proto.Message) error {
	type connection interface {
		Execute(method string, request, response proto.Message) error
	}
	return field(client, "namenode").Interface().(connection).Execute(method, request, response)
}

func field(owner any, name string) reflect.Value {
	private := reflect.ValueOf(owner).Elem().FieldByName(name)
	return reflect.NewAt(private.Type(), private.Addr().UnsafePointer()).Elem()
}
