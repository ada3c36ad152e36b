// Lines over time. A line is {run, series, label, color, dashes}.

// A moving mean. Near the start it narrows on both sides, since losses fall steeply there.
function smoothed(values, radius) {
  return values.map((_, at) => {
    const reach = Math.min(radius, at >> 1);
    const near = values.slice(at - reach, at + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

// The points in view, and one more on each side.
function pointsInView(line, x, smooths) {
  const {steps, means, lows = means, highs = means} = line.series;
  const xs = steps.map((step) => x.fromStep(line.run, step));
  const cut = (values) =>
      values.slice(Math.max(0, placeOf(xs, x.low) - 1), placeOf(xs, x.high) + 1);
  const radius = smooths ? Math.floor(view.smoothing ** 2 * cut(xs).length / 12) : 0;
  return {
    ...line,
    xs: cut(xs),
    steps: cut(steps),
    means: cut(means),
    lows: cut(lows),
    highs: cut(highs),
    smooth: cut(smoothed(means, radius)),
    rough: radius > 0 || lows !== means,
  };
}

// Without the highest and lowest hundredth, such as a slow first step.
function usual(values) {
  const outliers = Math.floor(values.length / 100);
  return Float64Array.from(values).sort().subarray(outliers, values.length - outliers);
}

function valueScale(lines, {format, zero, spikes, marks, logs, counts}) {
  const kept = spikes || marks ? (values) => values : usual;
  const lists = lines.flatMap((line) => [kept(line.lows), kept(line.highs), line.smooth]);
  const [least, most] = extent(lists.map((list) => list.filter((value) => value > 0)));
  if (logs && view.logarithmic && least < most) return logScale(least / 1.03, most * 1.03, format);
  const [low, high] = extent(zero || marks ? [...lists, [0]] : lists);
  const margin = (high - low) / 25;
  return linearScale(
      low < 0 ? low - margin : Math.max(0, low - margin), high + margin, format, counts ? 1 : 0);
}

function strokesOf(line, pointOf, marks, height) {
  const points = (values) => values.map((value, at) => pointOf(line.xs[at], value));
  const path = (d, more) => svg('path', {d, stroke: line.color, ...more});
  if (marks) {
    const stems = points(line.highs).map((point) => `M${point}V${height}`).join('');
    return {behind: [], front: [path(stems, {'stroke-width': 2, opacity: 0.7})]};
  }
  const dots = line.xs.length > 40 ? [] : points(line.means).map((point) => `M${point}h0`);
  const front = [
    path(
        'M' + points(line.smooth).join('L'),
        {class: 'line', 'stroke-width': 1.7, 'stroke-dasharray': line.dashes ?? 'none'}),
    path(dots.join(''), {'stroke-width': 4.5, 'stroke-linecap': 'round'}),
  ];
  if (!line.rough) return {behind: [], front};
  const outline = [...points(line.lows), ...points(line.highs).reverse()].join('L');
  return {behind: [path(`M${outline}Z`, {class: 'band', style: `fill: ${line.color}`})], front};
}

function describeLines(lines, x, format, at) {
  const slack = (x.high - x.low) / 25;
  const near = lines.filter((line) => line.xs[0] - slack <= at && at <= line.xs.at(-1) + slack)
                   .map((line) => [line, nearestPlace(line.xs, at)]);
  if (near.length === 0) return null;
  const stepOf = ([line, place]) => x.describe(line.steps[place]);
  const title = stepOf(near[0]);
  const every = Math.ceil(near.length / 16);
  const rows = near.filter((_, index) => index % every === 0).map(([line, place]) => {
    const [low, high] = [line.lows[place], line.highs[place]];
    const step = stepOf([line, place]);
    return [
      line.label + (step === title ? '' : `, ${step}`),
      format(line.means[place]) + (low < high ? ` (${format(low)} to ${format(high)})` : ''), line
    ];
  });
  return {title, rows};
}

// The style may have: a `format`; `zero`, to start there; `spikes`, to make room for the extremes;
// `exact`, for no smoothing; `marks`, for events; `counts`, for whole numbers; and `logs`, if a
// logarithmic scale suits it. Its `x` takes the place of the time axis.
function lineChart(width, all, style) {
  const x = style.x ?? timeAxis();
  const format = style.format ?? FORMATS.plain;
  const lines = all.map((line) => pointsInView(line, x, !style.exact))
                    .filter((line) => line.xs[0] <= x.high && line.xs.at(-1) >= x.low);
  if (lines.length === 0) return nothingToShow();
  const y = valueScale(lines, {...style, format});
  const paint = (across, height) => {
    const upTo = (value) => Math.max(
        -1, Math.min(2, 1 - y.share(view.logarithmic && style.logs ? Math.max(0, value) : value)));
    const pointOf = (at, value) =>
        `${(x.share(at) * across).toFixed(1)} ${(upTo(value) * height).toFixed(1)}`;
    const strokes = lines.map((line) => strokesOf(line, pointOf, style.marks, height));
    return [...strokes.flatMap((each) => each.behind), ...strokes.flatMap((each) => each.front)];
  };
  return [framed(width, {x, y, paint, describe: (at) => describeLines(lines, x, format, at)})];
}

// Each entry has a label and a line's look. Of many, it shows a few with the first and the last.
function legend(entries) {
  const every = Math.ceil(entries.length / (entries.length > 8 ? 4 : 8));
  const kept = entries.filter((_, index) => index % every === 0 || index === entries.length - 1);
  return html(
      'div', {class: 'legend'},
      ...kept.map((entry) => html('span', {}, swatch(entry), entry.label)));
}
