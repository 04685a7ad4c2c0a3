package compare

// worse returns the sign of a change for the worse in the case's metric.
func (c *Change) worse() float64 {
	if c.metric.Speed {
		return -1
	}
	return 1
}

// loss returns how much worse the case has become, in percent.
func (c *Change) loss() float64 { return c.worse() * c.Percent }

// judgeCases gives each change its verdict, which depends on the others too.
func (r *Report) judgeCases() {
	var pValues []float64
	for _, c := range r.Changes {
		if c.Basis != Unknown {
			pValues = append(pValues, c.estimate.pValue())
		}
	}
	most := cutoff(pValues, 1-Confidence)
	for i := range r.Changes {
		c := &r.Changes[i]
		// With nothing known of the noise, the figures are taken as they stand.
		worst, shown := c.loss(), true
		if c.Basis != Unknown {
			worst, shown = max(c.worse()*c.Interval[0], c.worse()*c.Interval[1]), c.estimate.pValue() <= most
			shown = shown && !c.erratic
		}
		switch {
		case shown && c.loss() > r.Threshold:
			c.Verdict = Regression
		case shown && -c.loss() > r.Threshold:
			c.Verdict = Improvement
		case worst > r.Threshold:
			c.Verdict = Inconclusive
		default:
			c.Verdict = OK
		}
	}
}
