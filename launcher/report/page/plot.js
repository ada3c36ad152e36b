// The page of `moiety bench`: one chart, whose x axis is logarithmic.

function showPlot({title, across, up, curves}) {
  document.title = title + ' – moiety';
  document.querySelector('h1').append(title);
  const lines =
      curves.map(({name, points, dashed}, index) => ({
                   label: name,
                   series: {steps: points.map(([x]) => x), means: points.map(([, y]) => y)},
                   color: COLORS[index % COLORS.length],
                   dashes: dashed ? DASHES[1] : DASHES[0],
                 }));
  const [low, high] = extent(lines.map((line) => line.series.steps));
  const x = {
    ...logScale(low / 1.1, high * 1.1),
    low,
    high,
    fromStep: (run, step) => step,
    describe: (step) => `${FORMATS.plain(step)} ${across}`,
  };
  const draw = (width) =>
      [...lineChart(width, lines, {x, zero: true, exact: true, spikes: true}), legend(lines)];
  addSection('Results', [card(up, 'Against ' + across, draw)]);
  for (const unused of document.querySelectorAll('nav, #summary')) unused.remove();
  addEventListener('resize', drawCards);
}
