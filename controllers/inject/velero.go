package inject

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/internal/job"
)

// veleroExcludes lists the volumes that Velero's file-system backup leaves out. Velero splits it at commas, and trims nothing.
const veleroExcludes = "backup.velero.io/backup-volumes-excludes"

// excludeFromBackup keeps Velero from copying the cache with each pod, and from restoring it into a read-only volume.
func excludeFromBackup(pod *corev1.Pod) {
	excluded := strings.FieldsFunc(pod.Annotations[veleroExcludes], func(r rune) bool { return r == ',' })
	for _, volume := range pod.Spec.Volumes {
		if job.IsOurs(volume) && !slices.Contains(excluded, volume.Name) {
			excluded = append(excluded, volume.Name)
		}
	}
	if len(excluded) > 0 {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, veleroExcludes, strings.Join(excluded, ","))
	}
}
