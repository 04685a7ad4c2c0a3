package results

import (
	"strings"
	"testing"
)

func TestTheRateIsDrawnOnlyForARunThatHasACourse(t *testing.T) {
	for _, c := range []struct {
		iterations int64
		seconds    float64
		slices     []float64
		drawn      bool
	}{
		{100, 0.04, []float64{0, 0, 0, 0}, false},
		{100, 0.04, []float64{0, 0, 0, 500}, false},
		{100, 2e-6, []float64{5, 5, 5, 5}, false},
		{100, 0, []float64{5, 5, 5, 5}, false},
		{5, 0.04, []float64{5, 0, 5, 5}, false},
		{100, 0.04, []float64{5, 0, 5, 5}, true},
	} {
		r := Result{Test: "ib_write_lat", Transport: "verbs", Size: 8, Rate: new(5.0)}
		r.Iterations, r.Seconds, r.Slices = c.iterations, c.seconds, c.slices
		text := render(t, Document{Results: []Result{r}}).text()
		if strings.Contains(text, "rate during the run") != c.drawn || strings.Contains(text, "e-09") {
			t.Errorf("%+v gives %s", c, text)
		}
	}
}
