// Package fault gives an error the reason that users see in conditions and events.
package fault

import (
	"errors"
	"fmt"
	"time"
)

// Reason says in one word why an item cannot be had.
type Reason string

// The reasons. Their text is part of the API.
const (
	InvalidSpec       Reason = "InvalidSpec"
	SecretNotFound    Reason = "SecretNotFound"
	NotFound          Reason = "NotFound"
	AccessDenied      Reason = "AccessDenied"
	AddressDenied     Reason = "AddressDenied"
	SourceUnavailable Reason = "SourceUnavailable"
	SourceChanged     Reason = "SourceChanged"
	ChecksumMismatch  Reason = "ChecksumMismatch"
	BadArchive        Reason = "BadArchive"
	TooLarge          Reason = "TooLarge"
	NoSpace           Reason = "NoSpace"
	// Internal is the reason of an error that carries none.
	Internal Reason = "Internal"
)

// BadContent reports whether the bytes themselves are at fault, so that every node would fail alike.
func (r Reason) BadContent() bool {
	return r == ChecksumMismatch || r == BadArchive || r == TooLarge
}

// SourceLost reports whether the source may no longer give the pinned bytes to any node.
func (r Reason) SourceLost() bool {
	return r == SourceChanged || r == ChecksumMismatch || r == NotFound || r == AccessDenied || r == SecretNotFound
}

// Error is a failure that a user can act on. Its text reaches statuses, events
// and logs, so it names the cause and the remedy, and never a credential or a URL's query.
type Error struct {
	Reason Reason
	// RetryAfter is how long the source asked us to stay away, if it did.
	RetryAfter time.Duration
	err        error
}

// New formats an Error as fmt.Errorf does, %w included.
func New(reason Reason, format string, args ...any) *Error {
	return &Error{Reason: reason, err: fmt.Errorf(format, args...)}
}

func (e *Error) Error() string { return e.err.Error() }

func (e *Error) Unwrap() error { return e.err }

// ReasonOf returns the outermost reason in err's chain: Internal if there is none, and "" for nil.
func ReasonOf(err error) Reason {
	if err == nil {
		return ""
	}
	if known, ok := errors.AsType[*Error](err); ok {
		return known.Reason
	}
	return Internal
}
