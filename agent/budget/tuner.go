package budget

// A trial keeps more connections if they bring minGain times the bytes a second, and fewer if they bring maxLoss times.
const minGain, maxLoss = 1.1, 0.97

// maxRest is the most measurements between two trials.
const maxRest = 16

// tuner finds how many connections a download needs, by trying more and fewer. It reads no clock.
type tuner struct {
	least, most int
	// limit is what is being measured. It differs from kept during a trial.
	limit, kept int
	keptRate    float64
	// widened is set if the last trial kept more connections.
	widened bool
	// resting counts down to the next trial, from rest. Trials become rarer while they change nothing.
	resting, rest int
}

// observe takes the bytes a second that limit connections have brought, and sets the next limit.
func (t *tuner) observe(rate float64) {
	gain, step := rate/t.keptRate, float64(t.limit)/float64(t.kept)
	switch {
	case step == 1 && t.resting > 0:
		t.resting--
	case step == 1:
		t.keptRate, t.widened = rate, false
		t.try(2 * t.kept)
		if t.limit == t.kept {
			t.tryFewer()
		}
	case step > 1 && gain >= minGain:
		t.kept, t.keptRate, t.widened, t.rest = t.limit, rate, true, 0
		switch {
		case gain >= 0.9*step: // Each connection is as fast as before, so the link is far from full.
			t.try(4 * t.kept)
		case gain >= 0.7*step:
			t.try(2 * t.kept)
		default:
			t.try(t.kept)
		}
	case step > 1 && !t.widened:
		t.tryFewer()
	case step < 1 && gain >= maxLoss:
		t.kept = t.limit // keptRate stays, so that small losses cannot add up.
		t.tryFewer()
	default:
		t.try(t.kept)
	}
}

func (t *tuner) tryFewer() { t.try(t.kept * 3 / 4) }

// try begins a trial, or a rest if the limit would not change.
func (t *tuner) try(limit int) {
	t.limit, t.resting = min(max(limit, t.least), t.most), 0
	if t.limit == t.kept {
		t.rest = min(2*t.rest+1, maxRest)
		t.resting = t.rest
	}
}
