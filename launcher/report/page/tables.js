// The summary of the runs, and their settings.

function table(kind, headings, rows) {
  const row = (tag, cells) =>
      html('tr', {}, ...cells.map((cell) => html(tag, {}, ...[cell].flat())));
  return html(
      'table', {class: kind}, row('th', headings), ...rows.map((cells) => row('td', cells)));
}

function summaryTable() {
  const lastOf = (key, format) => (run) => seriesOf(run, key) && format(seriesOf(run, key).last);
  const perSecond = (key, format) => (run) =>
      seriesOf(run, key) && format(seriesOf(run, key).last / seriesOf(run, 'total_s').last);
  const steps = (run) => run.lastStep >= 0 && [
    (run.firstStep > 1 ? FORMATS.whole(run.firstStep) + ' to ' : '') + FORMATS.whole(run.lastStep),
    Number(run.settings.get('train.steps')) > run.lastStep ?
        html('small', {}, ' of ' + FORMATS.whole(Number(run.settings.get('train.steps')))) :
        '',
  ];
  const best = (series) => series &&
      [FORMATS.plain(series.least), html('small', {}, ' at ' + FORMATS.whole(series.leastStep))];
  const columns = [
    ['Status', (run) => run.status],
    ['Steps', steps],
    ['Tokens', lastOf('total_tokens', (tokens) => FORMATS.plain(tokens, 3))],
    ['Training time', lastOf('total_s', FORMATS.duration)],
    ['Last loss', lastOf('loss', FORMATS.plain)],
    ['Best validation loss', (run) => best(run.series.get('validation_loss'))],
    ['Last accuracy', lastOf('validation_accuracy', FORMATS.percent)],
    ['Tokens/s', perSecond('total_tokens', FORMATS.whole)],
    ['Exposed comm.', perSecond('total_exposed_s', FORMATS.percent)],
  ].filter(([, cellOf]) => RUNS.some(cellOf));
  const switchOf = (run) => {
    const box = html('input', {type: 'checkbox', checked: '', autocomplete: 'off'});
    box.hidden = RUNS.length === 1;
    box.onchange = () => {
      run.shown = box.checked;
      show({});
    };
    return html('label', {title: run.folder}, box, swatch(run), run.name);
  };
  return table(
      '', ['Run', ...columns.map(([heading]) => heading)],
      RUNS.map((run) => [switchOf(run), ...columns.map(([, cellOf]) => cellOf(run) || '–')]));
}

function settingsTables() {
  const runs = RUNS.filter((run) => run.settings.size > 0);
  const paths = [...new Set(runs.flatMap((run) => [...run.settings.keys()]))];
  const valuesOf = (path) => runs.map((run) => run.settings.get(path) ?? '–');
  const differing = paths.filter((path) => path !== 'output' && new Set(valuesOf(path)).size > 1);
  const tableOf = (heading, chosen) => table(
      'settings', [heading, ...runs.map((run) => [swatch(run), run.name])],
      chosen.map((path) => [path, ...valuesOf(path)]));
  return [
    differing.length > 0 && html('div', {class: 'panel'}, tableOf('What differs', differing)),
    paths.length > 0 &&
        html(
            'details', {class: 'panel'}, html('summary', {}, `All ${paths.length} settings`),
            tableOf('Setting', paths)),
  ].filter(Boolean);
}
