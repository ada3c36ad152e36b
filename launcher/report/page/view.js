// The runs, and what the reader has chosen to see of them.

const DATA = JSON.parse(document.getElementById('data').textContent);
const mapOf = (object) => new Map(Object.entries(object ?? {}));

// As much of the end of its path as tells a run from the others.
function nameOf(folder) {
  const tail = (path, count) => path.split('/').filter(Boolean).slice(-count).join('/');
  const others =
      DATA.runs.map((run) => run.folder).filter((each) => tail(each, 0) !== tail(folder, 0));
  let count = 1;
  while (others.some((each) => tail(each, count) === tail(folder, count))) ++count;
  return tail(folder, count);
}

const RUNS = DATA.runs.map((run, index) => ({
                             ...run,
                             ...run.metrics,
                             name: nameOf(run.folder),
                             series: mapOf(run.metrics.series),
                             derived: mapOf(run.metrics.derived),
                             settings: mapOf(run.settings),
                             color: COLORS[index % COLORS.length],
                             dashes: DASHES[Math.floor(index / COLORS.length) % DASHES.length],
                             shown: true,
                           }));

const view = {
  along: 'steps',
  zoom: null,
  smoothing: 0,
  logarithmic: false
};
const shownRuns = () => RUNS.filter((run) => run.shown && run.lastStep >= 0);

// Changes the view, and has everything drawn again.
function show(changes) {
  Object.assign(view, changes);
  document.dispatchEvent(new Event('view'));
}

// What all charts over time share: a scale, and the way between a run's steps and its values.
function timeAxis() {
  const total = {tokens: 'total_tokens', time: 'total_s'}[view.along];
  const clockOf = (run) => run.derived.get(total) ?? {steps: [], means: []};
  const longest = Math.max(0, ...shownRuns().map((run) => clockOf(run).last ?? 0));
  const [unit, suffix] =
      (view.along === 'time' && TIME_UNITS.find(([size]) => longest >= 3 * size)) || [1, ' s'];
  const fromStep = (run, step) =>
      total ? interpolate(clockOf(run).steps, clockOf(run).means, step) / unit : step;
  const toStep = (run, at) =>
      (total ? interpolate(clockOf(run).means, clockOf(run).steps, at * unit) : at);
  const whole = extent(shownRuns().map(
      (run) => [Math.max(0, fromStep(run, run.firstStep - 1)), fromStep(run, run.lastStep)]));
  const [low, high] = view.zoom ?? whole;
  const format = (value, digits) =>
      FORMATS.plain(value, digits) + (view.along === 'time' ? suffix : '');
  return {
    ...linearScale(low, high, format, total ? 0 : 1),
    low,
    high,
    fromStep,
    toStep,
    describe: (step) => 'step ' + FORMATS.whole(step),
    zooms: true
  };
}
