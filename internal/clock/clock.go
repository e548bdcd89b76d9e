// Package clock waits for time to pass.
package clock

import (
	"context"
	"time"
)

// Sleep waits for the duration. If ctx ends first, it returns the cause.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
