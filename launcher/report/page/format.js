// Elements, and numbers as text. Strings only ever become text nodes, so a name cannot be markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes = {}, ...children) =>
    filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
    filled(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

// A sample of a line, for legends.
function swatch({color, dashes = 'none'}) {
  const line =
      svg('path', {d: 'M0 4h18', stroke: color, 'stroke-width': 3, 'stroke-dasharray': dashes});
  return svg('svg', {class: 'swatch', width: 18, height: 8}, line);
}

const shortened = (text, length) => (text.length > length ? '…' + text.slice(1 - length) : text);
const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

const significant = (value, digits) => Number(value.toPrecision(digits));

// In the largest of the `units` that leaves at least 1. They are [size, suffix], largest first.
function inUnits(value, digits, units) {
  const [size, suffix] = units.find(([each]) => Math.abs(value) >= each) ?? units.at(-1);
  return value === 0 ? '0' : significant(value / size, digits) + suffix;
}

const TIME_UNITS = [[86400, ' d'], [3600, ' h'], [60, ' min'], [1, ' s']];

// Each takes a value, and how many digits to give at most. Axes ask for many.
const FORMATS = {
  plain(value, digits = 4) {
    const size = Math.abs(value);
    if (size > 0 && (size < 1e-3 || size >= 1e15))
      return significant(value, digits).toExponential();
    if (size < (digits > 4 ? 1e3 : 1e4)) return String(significant(value, digits));
    return inUnits(value, digits, [[1e12, 'T'], [1e9, 'B'], [1e6, 'M'], [1e3, 'k']]);
  },
  whole: (value) => Math.round(value).toLocaleString('en'),
  percent: (value, digits = 3) => significant(100 * value, digits) + '%',
  seconds: (value, digits = 3) => inUnits(value, digits, [[1, ' s'], [1e-3, ' ms'], [1e-6, ' µs']]),
  duration: (value) => inUnits(value, 3, TIME_UNITS),
  bytes: (value, digits = 3) => inUnits(value, digits, [[1e9, ' GB'], [1e6, ' MB'], [1e3, ' kB']]),
};
