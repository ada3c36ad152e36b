// Puts the page together.

function addControls() {
  const [whole, along, smoothing, logarithmic] =
      ['whole', 'along', 'smoothing', 'logarithmic'].map((id) => document.getElementById(id));
  const chosen = () =>
      ({along: along.value, smoothing: smoothing.valueAsNumber, logarithmic: logarithmic.checked});
  whole.onclick = () => show({zoom: null});
  along.oninput = () => show({...chosen(), zoom: null});
  smoothing.oninput = logarithmic.oninput = () => show(chosen());
  Object.assign(view, chosen());

  let waiting = false;
  const drawSoon = () => {
    if (waiting) return;
    waiting = true;
    requestAnimationFrame(() => {
      waiting = false;
      whole.hidden = view.zoom === null;
      drawCards();
    });
  };
  document.addEventListener('view', drawSoon);
  addEventListener('resize', drawSoon);
  matchMedia('print').onchange = drawCards;
}

function showRuns() {
  const heading =
      RUNS.length > 3 ? `${RUNS.length} runs` : RUNS.map((run) => run.name).join('  ·  ');
  document.title = heading + ' – moiety';
  document.querySelector('h1').append(heading);
  document.getElementById('summary').append(summaryTable());
  document.getElementById('notes').append(
      ...RUNS.flatMap((run) => run.notes).map((note) => html('li', {}, note)));
  document.querySelector('footer').append(
      'Drag across a chart to zoom all of them, and double-click to see every step again. ' +
      `What lies faintly behind a line is its range before smoothing. Made by moiety ${
          DATA.version}.`);

  addSection('Losses', metricCharts(lossCharts()));
  addSection('Speed', metricCharts(CHARTS.Speed));
  addSection('Experts', [...metricCharts(CHARTS.Experts), ...forEachRun(expertLoadCards)]);
  addSection('Diagnostics', forEachRun(diagnosticCards));
  addSection('Other', metricCharts(otherCharts()));
  addSection('Settings', settingsTables());
  addControls();
}

(DATA.plot ? showPlot : showRuns)(DATA.plot);
drawCards();
