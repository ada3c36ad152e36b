// Charts of diagnostics.jsonl.

// For the groups of series, as in CHARTS. Any other group gets a plain chart.
const GROUP_CHARTS = new Map([
  [
    'gradient_cosines',
    ['Gradient agreement', 'The cosine between two modalities\' gradients', {zero: true}]
  ],
  ['gates', ['Gates', 'Learned scalars, such as those of cross-attention', {zero: true}]],
  [
    'deviation',
    ['Activation size', 'The standard deviation of each layer\'s output', {zero: true, logs: true}]
  ],
  ['entropy', ['Router entropy', 'Of a token\'s scores, in nats; low is decisive', {}]],
  ['load_entropy', ['Load entropy', 'Of the experts\' shares, in nats; high is even', {}]],
  ['load_spread', ['Load spread by layer', 'Busiest less idlest expert, over the mean', SHARE]],
  ['dead_experts', ['Dead experts', 'With almost none of the load', {zero: true, counts: true}]],
  [
    'expert_similarity',
    ['Expert similarity', 'Between the outputs of a token\'s experts', {zero: true}]
  ],
]);

function groupCard(run, name, group) {
  const [title, explanation, style] = GROUP_CHARTS.get(familyOf(name)) ?? [name, '', {}];
  const lines = [...group].map(
      ([label, series], index) => ({
        run,
        series,
        label,
        color: group.size <= 4 ? COLORS[index] : cssColor(RAMPS.ordered(index / (group.size - 1))),
      }));
  const part = name.includes('/') ? ': ' + name.slice(name.indexOf('/') + 1) : '';
  return card(
      title + part, explanation,
      (width) => [...lineChart(width, lines, {...style, exact: true}), legend(lines)]);
}

function gradientFlowCard(run, group) {
  // Parts come in the model's order, unless some began to learn later than others.
  const rows = [...group.keys()];
  if (new Set(rows.map((row) => group.get(row).steps[0])).size > 1) {
    rows.sort(new Intl.Collator('en', {numeric: true}).compare);
  }
  const parts = rows.map((row) => group.get(row));
  const steps = [...new Set(parts.flatMap((part) => part.steps))].sort((a, b) => a - b);
  const norms = parts.map((part) => new Map(part.steps.map((step, at) => [step, part.means[at]])));
  const [least, most] = extent(parts.map((part) => part.means.filter((norm) => norm > 0)));
  if (!(most > 0)) return null;
  const low = Math.max(least, most / 1e6);
  const shading = {
    name: 'gradient norm',
    ramp: RAMPS.rising,
    share: logScale(low, most).share,
    text: FORMATS.plain,
    ends: [low, most].map((norm) => FORMATS.plain(norm, 2)),
  };
  return card(
      'Gradient flow', 'Each part\'s norm, on a logarithmic scale; blank while frozen', (width) => {
        const x = timeAxis();
        const stepAt = (at) => steps[nearestPlace(steps, x.toStep(run, at))];
        return heatMap(width, {
          x,
          shading,
          rows,
          columnAt(at) {
            const step = stepAt(at);
            return x.toStep(run, at) > run.lastStep ? undefined : (row) => norms[row].get(step);
          },
          title: (at, row) => `${rows[row]}, step ${FORMATS.whole(stepAt(at))}`,
        });
      });
}

// A card with a choice of step and layer. `draw` gets that entry of the snapshot's `kind`.
function snapshotCard(run, kind, title, explanation, draw) {
  const snapshots = run.diagnostics.snapshots.filter((each) => mapOf(each[kind]).size > 0);
  if (snapshots.length === 0) return null;
  const names = [...new Set(snapshots.flatMap((each) => Object.keys(each[kind])))];
  const layer = chooser('Layer', names);
  const step = chooser(
      'Step', snapshots.map((each) => 'step ' + FORMATS.whole(each.step)), snapshots.length - 1);
  return card(title, explanation, (width) => {
    const snapshot = snapshots[step.selectedIndex];
    const entry = mapOf(snapshot[kind]).get(names[layer.selectedIndex]);
    return entry ? draw(width, entry, snapshot) : nothingToShow();
  }, [layer, step]);
}

// Bin i lies between edges i - 1 and i.
function histogramChart(width, byModality, {edges}) {
  const lines = Object.entries(byModality).map(([label, counts], index) => {
    const total = counts.reduce((sum, count) => sum + count, 0) || 1;
    return {
      label,
      color: COLORS[index % COLORS.length],
      shares: counts.map((count) => count / total)
    };
  });
  const bins = edges.length + 1;
  const middle = edges.length / 2;
  const reach = Math.max(
      1,
      ...lines.flatMap(
          (line) => line.shares.map((share, bin) => (share > 0 ? Math.abs(bin - middle) + 1 : 0))));
  const edgeText = (edge) => (
      Math.abs(edge) < 0.9 ? `${Math.sign(edge)}/${Math.round(1 / Math.abs(edge))}` : String(edge));
  const x = {
    ...linearScale(middle - reach, middle + reach),
    ticks: (count) => [
        [middle, '0'],
        ...edges.map((edge, index) => [index + 0.5, edgeText(edge), edge])
            .filter(
                ([at, , edge]) => Math.abs(at - middle) > reach / count &&
                    Math.abs(at - middle) <= reach &&
                    Math.round(Math.log2(Math.abs(edge))) % Math.ceil(2 * reach / count) === 0)],
  };
  const y = linearScale(
      0, 1.05 * Math.max(0, extent(lines.map((line) => line.shares))[1]), FORMATS.percent);
  const paint = (across, height) => lines.map(({shares, color}) => {
    const stairs = shares.map(
        (share, bin) => `V${(1 - y.share(share)) * height}H${x.share(bin + 0.5) * across}`);
    return svg('path', {
      class: 'line',
      d: `M${x.share(-0.5) * across} ${height}${stairs.join('')}V${height}`,
      stroke: color,
      'stroke-width': 1.5,
      style: `fill: ${color}; fill-opacity: 0.15`,
    });
  });
  const describe = (at) => {
    const bin = Math.min(bins - 1, Math.max(0, Math.round(at)));
    const [low, high] =
        [bin - 1, bin].map((index) => (index in edges ? edgeText(edges[index]) : '∞'));
    return {
      title: `${bin === 0 ? '-' : ''}${low} to ${high}`,
      rows: lines.map((line) => [line.label, FORMATS.percent(line.shares[bin] ?? 0), line]),
    };
  };
  return [framed(width, {x, y, height: 188, paint, describe}), legend(lines)];
}

function attentionChart(width, {queries, columns, pooled, peak, cells}) {
  const levels = bytesOf(cells);
  return heatMap(width, {
    x: bandScale(numbersTo(columns).map((column) => column * pooled)),
    rows: numbersTo(queries),
    columnAt: (column) => (query) => (levels[query * columns + column] / 255) * peak,
    shading: {
      name: 'weight',
      ramp: RAMPS.rising,
      share: (weight) => weight / peak,
      text: (weight) => FORMATS.plain(weight, 2),
      ends: ['0', FORMATS.plain(peak, 2)],
    },
    title: (column, query) => `Query ${query}, feature ${column * pooled}`,
  });
}

function modalityLoadChart(width, byModality) {
  const [rows, shares] = [Object.keys(byModality), Object.values(byModality)];
  const experts = shares[0].length;
  return heatMap(width, {
    x: bandScale(numbersTo(experts)),
    rows,
    shading: LOAD_SHADING,
    columnAt: (expert) => (row) => (shares[row][expert] ?? 0) * experts,
    title: (expert, row) => `Expert ${expert}, ${rows[row]}`,
  });
}

function diagnosticCards(run) {
  if (!run.diagnostics) return [];
  const groups =
      new Map(Object.entries(run.diagnostics.groups).map(([name, group]) => [name, mapOf(group)]));
  const flow = groups.get('gradient_norms');
  groups.delete('gradient_norms');
  const order = (name) => ([...GROUP_CHARTS.keys(), familyOf(name)].indexOf(familyOf(name)));
  return [
    ...grid(
        [
          flow && gradientFlowCard(run, flow),
          snapshotCard(
              run, 'attention', 'Cross-attention',
              'A row for each query, a column for each feature', attentionChart),
          snapshotCard(
              run, 'histograms', 'Activations', 'Bins double away from 0, so a bell has two humps',
              histogramChart),
          snapshotCard(
              run, 'loadByModality', 'Expert use by modality', 'A column for each expert',
              modalityLoadChart),
        ],
        'wide'),
    ...grid([...groups]
                .sort(([a], [b]) => order(a) - order(b))
                .map(([name, group]) => groupCard(run, name, group))),
  ];
}
