// Package csi serves kubelet's plugin registration and the CSI node service, on one socket.
package csi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/jobcache/jobcache/agent/localize"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

const (
	// kubeletPrefix begins the attributes that kubelet sets, replacing any that the pod's author gave.
	kubeletPrefix = "csi.storage.k8s.io/"
	// deadlineMargin lets kubelet get our error, which becomes an event, before its own deadline passes.
	deadlineMargin = 5 * time.Second
)

var errUnnamed = errors.New("the volume id and the target path are required")

// Localizer mounts and unmounts volumes.
type Localizer interface {
	Publish(context.Context, localize.Volume) error
	Unpublish(id, target string) error
}

type node struct {
	spec.UnimplementedNodeServer
	*Server
}

func (n node) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: n.NodeName}, nil
}

func (node) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	return &spec.NodeGetCapabilitiesResponse{}, nil
}

func (n node) NodePublishVolume(
	ctx context.Context, request *spec.NodePublishVolumeRequest,
) (*spec.NodePublishVolumeResponse, error) {
	claim, err := parseClaim(request.GetVolumeContext())
	if request.GetVolumeCapability().GetMount() == nil {
		err = errors.Join(err, errors.New("the volume capability must be a mount"))
	}
	if err := errors.Join(err, n.checkVolume(request.GetVolumeId(), request.GetTargetPath())); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(deadlineMargin, time.Until(deadline)/10)))
		defer cancel()
	}
	volume := localize.Volume{ID: request.GetVolumeId(), Target: request.GetTargetPath(), Claim: claim}
	if err := n.Localizer.Publish(ctx, volume); err != nil {
		return nil, status.Errorf(codeOf(err), "%s: JobCache %q: %v", fault.ReasonOf(err).Public(), claim.JobCache, err)
	}
	return &spec.NodePublishVolumeResponse{}, nil
}

// codeOf picks among the codes after which kubelet still unpublishes.
// After any other code, the volume's hold would be left behind.
func codeOf(err error) codes.Code {
	switch {
	case errors.Is(err, localize.ErrBusy):
		return codes.Aborted
	case fault.Is(err, fault.LacksRoom):
		return codes.ResourceExhausted
	}
	return codes.Unavailable
}

func (n node) NodeUnpublishVolume(
	_ context.Context, request *spec.NodeUnpublishVolumeRequest,
) (*spec.NodeUnpublishVolumeResponse, error) {
	if err := n.checkVolume(request.GetVolumeId(), request.GetTargetPath()); errors.Is(err, errUnnamed) {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	} else if err != nil {
		return &spec.NodeUnpublishVolumeResponse{}, nil //nolint:nilerr // Nothing was ever mounted there.
	}
	if err := n.Localizer.Unpublish(request.GetVolumeId(), request.GetTargetPath()); err != nil {
		return nil, status.Error(codeOf(err), err.Error())
	}
	return &spec.NodeUnpublishVolumeResponse{}, nil
}

func (n node) checkVolume(id, target string) error {
	if id == "" || target == "" {
		return errUnnamed
	}
	// A mount anywhere else would not reach the host, and the pod would start with an empty directory.
	if !strings.HasPrefix(filepath.Clean(target), filepath.Join(n.KubeletDir, "pods")+"/") {
		return fmt.Errorf("kubelet keeps this volume at %s, which is not under the chart's kubeletDir, %s; "+
			"set kubeletDir to kubelet's --root-dir", target, n.KubeletDir)
	}
	return nil
}

func parseClaim(attributes map[string]string) (brokerapi.Claim, error) {
	claim := brokerapi.Claim{
		JobCache: attributes[v1alpha1.AttributeJobCache], Namespace: attributes[kubeletPrefix+"pod.namespace"],
		Pod: attributes[kubeletPrefix+"pod.name"], PodUID: attributes[kubeletPrefix+"pod.uid"],
	}
	var problems []string
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		if key != v1alpha1.AttributeJobCache && !strings.HasPrefix(key, kubeletPrefix) {
			problems = append(problems,
				fmt.Sprintf("the volume attribute %q is unknown: the only one is %q", key, v1alpha1.AttributeJobCache))
		}
	}
	if claim.JobCache == "" {
		problems = append(problems,
			fmt.Sprintf("set the volume attribute %q to the name of a JobCache", v1alpha1.AttributeJobCache))
	} else if !job.IsReference(claim.JobCache) {
		problems = append(problems,
			fmt.Sprintf("%q cannot be a JobCache's name: give NAME, or OWNER/NAME for a shared one, in lower case", claim.JobCache))
	}
	if claim.Namespace == "" || claim.Pod == "" || claim.PodUID == "" {
		problems = append(problems, "kubelet did not name the pod: the CSIDriver needs podInfoOnMount")
	}
	if len(problems) > 0 {
		return claim, errors.New(strings.Join(problems, "; "))
	}
	claim.JobCache = job.Normalize(claim.Namespace, claim.JobCache)
	return claim, nil
}
