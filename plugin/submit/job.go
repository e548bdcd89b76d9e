package submit

import (
	"context"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/session"
)

const (
	// DefaultWorkingDir is an empty directory that any user can write to, as a Hadoop task's is.
	DefaultWorkingDir = "/task"
	// retries gives four attempts in all, as in Hadoop.
	retries = 3
)

// startJob creates a Job with the JobCache's name, adding a random suffix if that name is taken.
func startJob(ctx context.Context, s *session.Session, o Options) (*batchv1.Job, error) {
	job, c := newJob(s.Namespace, o), s.Client
	var err error
	if o.DryRun == DryRunServer {
		c = client.NewDryRunClient(c)
	}
	if o.DryRun != DryRunClient {
		if err = c.Create(ctx, job); apierrors.IsAlreadyExists(err) {
			job.Name, job.GenerateName = "", o.Name+"-"
			err = c.Create(ctx, job)
		}
	}
	job.SetGroupVersionKind(batchv1.SchemeGroupVersion.WithKind("Job"))
	return job, err
}

func newJob(namespace string, o Options) *batchv1.Job {
	labels := map[string]string{v1alpha1.LabelUse: o.Name}
	pod := corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever}
	task := corev1.Container{Name: "task", Image: o.Image, WorkingDir: o.WorkingDir}
	for _, word := range o.Command {
		// Escape $, or kubelet would expand $(NAME).
		task.Command = append(task.Command, strings.ReplaceAll(word, "$", "$$"))
	}
	if task.WorkingDir == "" {
		task.WorkingDir = DefaultWorkingDir
		task.VolumeMounts = []corev1.VolumeMount{{Name: "task", MountPath: DefaultWorkingDir}}
		pod.Volumes = []corev1.Volume{{
			Name: "task", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}},
		}}
	}
	pod.Containers = []corev1.Container{task}
	return &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: o.Name, Labels: labels},
		Spec: batchv1.JobSpec{
			BackoffLimit: new(int32(retries)),
			Template:     corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod},
		},
	}
}
