// Charts of metrics.jsonl. A row of CHARTS is [key, title, explanation, style for lineChart]. Keys
// that continue with a slash, such as "validation_loss/books", share a further chart.

const LOSS = {
  logs: true,
  spikes: true
};
const SHARE = {
  format: FORMATS.percent,
  zero: true
};
const TIME = {
  format: FORMATS.seconds,
  zero: true
};
const CHARTS = {
  Losses: [
    ['loss', 'Training loss', 'All terms, with their weights', LOSS],
    ['lm_loss', 'Cross-entropy', 'Of the training text, in nats', LOSS],
    ['mtp_loss', 'Multi-token prediction', 'Cross-entropy of the tokens further ahead', LOSS],
    ['validation_loss', 'Validation loss', 'On held-out data', {...LOSS, exact: true}],
    [
      'validation_accuracy', 'Validation accuracy', 'Answers that are wholly right',
      {format: FORMATS.percent, exact: true}
    ],
    ['indexer_loss', 'Indexer loss', 'From its layer\'s attention; unweighted', LOSS],
    ['classifier_loss', 'Classifier loss', 'Unweighted', LOSS],
    ['action_loss', 'Action loss', 'Unweighted', LOSS],
    ['contrastive_loss', 'Contrastive loss', 'Unweighted', LOSS],
    ['distill_loss', 'Distillation loss', 'Unweighted; 0 is the teacher', LOSS],
    ['dpo_loss', 'DPO loss', 'It starts at ln 2', LOSS],
    ['reward_accuracy', 'Reward accuracy', 'Pairs whose chosen answer has gained more', SHARE],
    ['reward_margin', 'Reward margin', 'The chosen answer\'s less the rejected one\'s', {}],
    ['chosen_reward', 'Chosen reward', '0 at the starting weights', {}],
    ['rejected_reward', 'Rejected reward', '0 at the starting weights', {}],
    ['task_weight', 'Task weights', '', {}],
    ['grad_norm', 'Gradient norm', 'Before clipping', {...LOSS, zero: true}],
    ['learning_rate', 'Learning rate', 'At each step', {zero: true, exact: true}],
    ['stage', 'Stage', 'From 1', {exact: true, counts: true}],
    [
      'skipped', 'Skipped steps', 'Their loss or gradient was not finite',
      {marks: true, counts: true}
    ],
  ],
  Speed: [
    ['tokens_per_s', 'Throughput', 'Tokens a second, over all ranks', {zero: true}],
    ['tflops', 'TFLOP/s', 'Of the model, on each rank', {zero: true}],
    ['peak_share', 'Share of peak', 'Model FLOPs utilisation', SHARE],
    ['step_s', 'Step time', 'Without evaluation and saving', TIME],
    [
      'exposed_share', 'Exposed communication', 'The share of a step that compute spent waiting',
      SHARE
    ],
    ['comm_s', 'Communication time', 'In a step, hidden or not', TIME],
    ['exposed_comm_s', 'Waiting time', 'The part of it that compute waited for', TIME],
    [
      'peak_memory_bytes', 'Peak memory', 'Of the fullest rank\'s tensors',
      {format: FORMATS.bytes, zero: true, exact: true}
    ],
  ],
  Experts: [
    ['rank_load', 'Rank load', 'The busiest rank\'s expert rows over the mean; 1 is even', {}],
    [
      'experts_moved', 'Experts moved', 'Between ranks, at each look at the load',
      {marks: true, counts: true}
    ],
    ['load_spread', 'Load spread', 'Busiest less idlest expert, over the mean', SHARE],
    [
      'idle_experts', 'Idle experts', 'With no rows in a step, over all layers',
      {zero: true, spikes: true, counts: true}
    ],
    ['experts_per_token', 'Real experts', 'For a token, on average', {zero: true}],
    ['dropped', 'Dropped', 'Choices past an expert\'s capacity', SHARE],
    ['resident_rows', 'Resident rows', 'Served by experts on the device', SHARE],
    ['balance_loss', 'Balance loss', 'Unweighted; 1 is best', {}],
    ['importance_loss', 'Importance loss', 'Unweighted; 0 is best', {logs: true}],
    ['diversity_loss', 'Diversity loss', 'Unweighted; 0 is best', {logs: true}],
    ['router_diversity_loss', 'Router diversity loss', 'Unweighted; 0 is best', {logs: true}],
    ['z_loss', 'Router z loss', 'Unweighted', {logs: true}],
  ],
};

const KEYS = [...new Set(RUNS.flatMap((run) => [...run.series.keys()]))];
const familyOf = (key) => key.split('/')[0];
const seriesOf = (run, key) => run.series.get(key) ?? run.derived.get(key);

// Colours tell runs apart, and dashes keys. With one run, colours are free for the keys.
function keysCard(keys, title, explanation, style) {
  if (!RUNS.some((run) => keys.some((key) => seriesOf(run, key)))) return null;
  const looks = keys.map((key, index) => ({
                           label: key.slice(key.indexOf('/') + 1),
                           ...(RUNS.length > 1 ? {dashes: DASHES[index % DASHES.length]} :
                                                 {color: COLORS[index % COLORS.length]}),
                         }));
  const isFamily = keys[0].includes('/');
  const lineOf = (run, key, index) => ({
    run,
    series: seriesOf(run, key),
    color: run.color,
    dashes: run.dashes,
    ...(isFamily ? looks[index] : {}),
    label: [RUNS.length > 1 && run.name, (isFamily || RUNS.length === 1) && looks[index].label]
               .filter(Boolean)
               .join(': '),
  });
  return card(title, explanation, (width) => {
    const lines = shownRuns().flatMap((run) => keys.map((key, index) => lineOf(run, key, index)));
    const key = isFamily ? [legend(looks.map((look) => ({color: 'currentColor', ...look})))] : [];
    return [...lineChart(width, lines.filter((line) => line.series), style), ...key];
  });
}

// On one rank, or without a capacity, these would be flat lines.
function isIdle([key]) {
  const isZero = (series) => !series || series.means.every((value) => value === 0);
  return ['comm_s', 'exposed_comm_s', 'experts_moved', 'dropped'].includes(key) &&
      KEYS.includes(key) && RUNS.every((run) => isZero(run.series.get(key)));
}

function metricCharts(charts) {
  const cards =
      charts.filter((chart) => !isIdle(chart)).flatMap(([key, title, explanation, style]) => {
        const parts = KEYS.filter((each) => each.startsWith(key + '/'));
        return [
          keysCard([key], title, explanation, style),
          parts.length > 0 && keysCard(parts, title + ', by part', explanation, style)
        ];
      });
  const zeros = charts.filter(isIdle).map(([, title]) => title.toLowerCase()).join(', ');
  return [
    ...grid(cards), ...(zeros ? [html('p', {class: 'zeros'}, `Zero throughout: ${zeros}.`)] : [])
  ];
}

const UNKNOWN_KEYS = [...new Set(KEYS.map(familyOf))].filter(
    (key) => !Object.values(CHARTS).flat().some(([known]) => known === key));
const validates = (key) => key.startsWith('validation_');

// Modalities and heads bring figures of their own, which belong beside the validation loss.
function lossCharts() {
  const further = UNKNOWN_KEYS.filter(validates).map(
      (key) => [key, 'V' + key.slice(1).replaceAll('_', ' '), 'On held-out data', {exact: true}]);
  const place = CHARTS.Losses.findLastIndex(([key]) => validates(key)) + 1;
  return [...CHARTS.Losses.slice(0, place), ...further, ...CHARTS.Losses.slice(place)];
}

const otherCharts = () =>
    UNKNOWN_KEYS.filter((key) => !validates(key)).map((key) => [key, key, '', {}]);
