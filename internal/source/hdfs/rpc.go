package hdfs

import (
	"errors"
	"os"

	"github.com/colinmarc/hdfs/v2"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// This file makes the calls that the library has no method for.
// Its message types are internal, so they are found by name.

type message struct{ protoreflect.Message }

func newMessage(name protoreflect.Name) (message, error) {
	kind, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName("hadoop.hdfs").Append(name))
	if err != nil {
		return message{}, err
	}
	return message{kind.New()}, nil
}

func (m message) field(name protoreflect.Name) protoreflect.FieldDescriptor {
	return m.Descriptor().Fields().ByName(name)
}

// invoke calls a method, whose messages are named stem+"RequestProto" and stem+"ResponseProto".
func invoke(
	client *hdfs.Client, method string, stem protoreflect.Name, arguments map[protoreflect.Name]any,
) (message, error) {
	request, requestErr := newMessage(stem + "RequestProto")
	response, responseErr := newMessage(stem + "ResponseProto")
	if err := errors.Join(requestErr, responseErr); err != nil {
		return message{}, err
	}
	for name, value := range arguments {
		request.Set(request.field(name), protoreflect.ValueOf(value))
	}
	return response, execute(client, method, request.Interface(), response.Interface())
}

// listBatch lists the children of dir whose names follow after. Unlike the library it asks for their blocks,
// since only those tell whether a writer has a file open.
func listBatch(client *hdfs.Client, dir, after string) (batch []*hdfs.FileStatus, more bool, err error) {
	response, err := invoke(client, "getListing", "GetListing",
		map[protoreflect.Name]any{"src": dir, "startAfter": []byte(after), "needLocation": true})
	if err != nil {
		return nil, false, err
	}
	if !response.Has(response.field("dirList")) {
		return nil, false, os.ErrNotExist
	}
	listing := message{response.Get(response.field("dirList")).Message()}
	children := listing.Get(listing.field("partialListing")).List()
	for i := range children.Len() {
		batch = append(batch, children.Get(i).Message().Interface().(*hdfs.FileStatus))
	}
	return batch, listing.Get(listing.field("remainingEntries")).Uint() > 0, nil
}

// isObserver reports whether a NameNode that answers reads says that it is not the active one.
func isObserver(client *hdfs.Client) (bool, error) {
	const active = 1 // in HAServiceStateProto
	response, err := invoke(client, "getHAServiceState", "HAServiceState", nil)
	if _, refused := errors.AsType[remoteError](err); refused {
		return false, nil // A Hadoop that lacks this call is older than observers.
	}
	return err == nil && response.Get(response.field("state")).Enum() != active, err
}
