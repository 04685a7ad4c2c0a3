package mesh

// cardTally sums up the pairs that a card sends, or those that it receives.
type cardTally struct {
	figures      []float64
	slow, failed int
}

func (t *cardTally) add(p *Pair) {
	switch p.Status {
	case Slow:
		t.slow++
	case Failed:
		t.failed++
	default:
	}
	if p.measured() {
		t.figures = append(t.figures, *byBandwidth.of(p))
	}
}

func (t *cardTally) median() *float64 {
	if len(t.figures) == 0 {
		return nil
	}
	return new(median(t.figures))
}

// listCards fills in Report.Cards. A card is slow, or has failed, if most of its pairs in one direction are or have.
func (r *Report) listCards() {
	sent, received := make([]cardTally, len(r.members)), make([]cardTally, len(r.members))
	for i := range r.Pairs {
		p := &r.Pairs[i]
		sent[p.edge.from].add(p)
		received[p.edge.to].add(p)
	}
	for i, m := range r.members {
		out, in := &sent[i], &received[i]
		c := Card{
			Rank: m.Rank, Host: r.host(m.Rank), Device: m.Port, Rail: m.rail, Rate: m.rate, Status: OK,
			Sends: out.median(), Receives: in.median(),
		}
		switch {
		case m.cut != "":
			c.Status = Cut
		case out.failed > len(out.figures) || in.failed > len(in.figures):
			c.Status = Failed
		case 2*out.slow > len(out.figures) || 2*in.slow > len(in.figures):
			c.Status = Slow
		case c.Sends == nil && c.Receives == nil:
			c.Status = Skipped
		}
		r.Cards = append(r.Cards, c)
	}
}
