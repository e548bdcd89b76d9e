package fault

// Trait is something that holds for every failure with a given reason. Code that must decide what follows a failure
// asks for a trait, so that all decisions about a reason are in the one table below.
type Trait uint

const (
	// Transient means that the same request may succeed a moment later, so it is retried.
	Transient Trait = 1 << iota
	// KeepsStaging means that the bytes fetched so far are still right, so the next try resumes them.
	KeepsStaging
	// NodeOnly means that the failure says nothing about the pinned version: another node may get it.
	NodeOnly
	// MovesJob means that the source may no longer give the pinned bytes to any node, so a service may be moved.
	MovesJob
	// BadContent means that the bytes themselves are at fault, so every node and tenant would fail alike.
	BadContent
	// AsksPeers means that the origin will not give the bytes, so nodes that may hold them are waited for.
	AsksPeers
	// Unauthorized means that other credentials, or those of another pod, may succeed.
	Unauthorized
	// NeedsUser means that waiting does not help: somebody must change the spec, a Secret or the source.
	NeedsUser
	// MissingObject means that an object in the cluster is missing, so checking again costs the source nothing.
	MissingObject
	// LacksRoom means that the node would take the entry once other entries have been released.
	LacksRoom
)

var traits = map[Reason]Trait{
	InvalidSpec:            NeedsUser,
	SecretNotFound:         KeepsStaging | MovesJob | AsksPeers | Unauthorized | NeedsUser | MissingObject,
	ServiceAccountNotFound: KeepsStaging | MovesJob | AsksPeers | Unauthorized | NeedsUser | MissingObject,
	NotFound:               MovesJob | AsksPeers | NeedsUser,
	AccessDenied:           KeepsStaging | MovesJob | AsksPeers | Unauthorized | NeedsUser,
	AddressDenied:          AsksPeers | NeedsUser,
	SourceUnavailable:      Transient | KeepsStaging | NodeOnly | AsksPeers,
	SourceChanged:          MovesJob | AsksPeers,
	ChecksumMismatch:       MovesJob | BadContent | NeedsUser,
	BadArchive:             BadContent | NeedsUser,
	TooLarge:               BadContent | NeedsUser,
	NoSpace:                NodeOnly | LacksRoom,
	QuotaExceeded:          NodeOnly | LacksRoom,
	Internal:               NodeOnly,

	ControllerUnavailable: Transient | KeepsStaging | NodeOnly,
	Abandoned:             KeepsStaging | NodeOnly | Unauthorized,
}

// Is reports whether the reason has a trait. A reason that is not in the table has none.
func (r Reason) Is(trait Trait) bool { return traits[r]&trait != 0 }

// Is reports whether an error's reason has a trait. It is false for nil.
func Is(err error, trait Trait) bool { return ReasonOf(err).Is(trait) }
