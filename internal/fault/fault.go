// Package fault gives an error the reason that users see in conditions and events, and says what follows from each reason.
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
	InvalidSpec            Reason = "InvalidSpec"
	SecretNotFound         Reason = "SecretNotFound"
	ServiceAccountNotFound Reason = "ServiceAccountNotFound"
	NotFound               Reason = "NotFound"
	AccessDenied           Reason = "AccessDenied"
	AddressDenied          Reason = "AddressDenied"
	SourceUnavailable      Reason = "SourceUnavailable"
	SourceChanged          Reason = "SourceChanged"
	ChecksumMismatch       Reason = "ChecksumMismatch"
	BadArchive             Reason = "BadArchive"
	TooLarge               Reason = "TooLarge"
	NoSpace                Reason = "NoSpace"
	QuotaExceeded          Reason = "QuotaExceeded"
	// Internal is the reason of an error that carries none.
	Internal Reason = "Internal"
)

// These reasons arise only inside the agent. Users see both as Internal.
const (
	// ControllerUnavailable means that the controller gave the agent no answer.
	ControllerUnavailable Reason = "ControllerUnavailable"
	// Abandoned means that the pod or prefetch whose credentials a download needs is gone. Another may continue it.
	Abandoned Reason = "Abandoned"
)

// NotShared means that a pod may not use another namespace's JobCache, or that there is none. Users see it as NotFound.
const NotShared Reason = "NotShared"

// Public returns the reason as users see it in events, conditions and metrics.
func (r Reason) Public() Reason {
	switch r {
	case ControllerUnavailable, Abandoned:
		return Internal
	case NotShared:
		return NotFound
	}
	return r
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

// RetryAfterOf returns how long the source asked us to wait, or 0.
func RetryAfterOf(err error) time.Duration {
	if known, ok := errors.AsType[*Error](err); ok {
		return known.RetryAfter
	}
	return 0
}
