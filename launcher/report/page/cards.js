// The page's sections, and the cards in them.

const CARDS = [];

// `draw(width)` gives the chart's elements.
function card(title, explanation, draw, controls = []) {
  const plot = html('div', {class: 'plot'});
  const caption = html(
      'figcaption', {}, html('div', {}, html('h3', {}, title), html('p', {}, explanation)),
      html('div', {class: 'controls'}, ...controls));
  const redraw = (width) => plot.replaceChildren(
      ...(DATA.plot || shownRuns().length > 0 ? draw(width) : nothingToShow()));
  caption.addEventListener('input', () => redraw(plot.clientWidth));
  CARDS.push({plot, redraw});
  return html('figure', {class: 'panel'}, caption, plot);
}

function drawCards() {
  // All widths first: measuring between changes would lay the page out again for each card.
  const widths = CARDS.map(({plot}) => plot.clientWidth);
  CARDS.forEach(({redraw}, index) => widths[index] > 0 && redraw(widths[index]));
}

function chooser(name, labels, chosen = 0) {
  const select =
      html('select', {'aria-label': name}, ...labels.map((label) => html('option', {}, label)));
  select.selectedIndex = chosen;
  select.hidden = labels.length < 2;
  return select;
}

// Nothing, if there are no cards.
function grid(cards, kind = '') {
  const present = cards.filter(Boolean);
  return present.length === 0 ? [] : [html('div', {class: 'cards ' + kind}, ...present)];
}

// For charts that cannot lie on top of each other: those of each run in turn, under its name.
function forEachRun(elementsOf) {
  return RUNS.flatMap((run) => {
    const elements = elementsOf(run);
    if (elements.length === 0 || RUNS.length === 1) return elements;
    const block = html('div', {}, html('h4', {}, swatch(run), run.name), ...elements);
    document.addEventListener('view', () => (block.hidden = !run.shown));
    return [block];
  });
}

function addSection(title, elements) {
  if (elements.length === 0) return;
  const id = title.toLowerCase();
  document.querySelector('main').append(html('section', {id}, html('h2', {}, title), ...elements));
  document.getElementById('links').append(html('a', {href: '#' + id}, title));
}
