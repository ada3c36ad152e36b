// From values to positions and colours. A scale has `share`, from a value to 0..1; its inverse
// `value`; and `ticks`, which gives about so many [value, label].

function linearScale(low, high, format = FORMATS.plain, leastStep = 0) {
  if (!(high - low > 1e-9 * Math.abs(high))) {
    const margin = Math.abs(high) / 10;
    [low, high] = [low - margin, high + (margin || 1)];
  }
  return {
    share: (value) => (value - low) / (high - low),
    value: (share) => low + share * (high - low),
    ticks(count) {
      const rough = Math.max(leastStep, (high - low) / count);
      const power = 10 ** Math.floor(Math.log10(rough));
      const step = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.8 * rough);
      const first = Math.ceil(low / step - 1e-9);
      const length = Math.floor(high / step + 1e-9) - first + 1;
      return Array.from({length}, (_, index) => (first + index) * step)
          .map((value) => [value, format(value, 7)]);
    },
  };
}

function logScale(low, high, format = FORMATS.plain) {
  const powers = linearScale(Math.log10(low), Math.log10(high));
  return {
    share: (value) => powers.share(Math.log10(value)),
    value: (share) => 10 ** powers.value(share),
    ticks(count) {
      if (high < 6 * low) return linearScale(low, high, format).ticks(count);
      const decades = Math.log10(high / low);
      const values = [];
      for (let power = Math.floor(Math.log10(low)); 10 ** power <= high;
           power += Math.ceil(decades / count)) {
        values.push(...(decades < 2.5 ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power));
      }
      return values.filter((value) => low <= value && value <= high)
          .map((value) => [value, format(value, 3)]);
    },
  };
}

// Equal bands, whose values are their numbers.
function bandScale(labels) {
  return {
    bands: labels.length,
    share: (band) => (band + 0.5) / labels.length,
    value: (share) => Math.min(labels.length - 1, Math.floor(share * labels.length)),
    ticks(count) {
      const every = 2 ** Math.max(0, Math.ceil(Math.log2(labels.length / count)));
      return labels.map((label, band) => [band, shortened(String(label), 32)])
          .filter(([band]) => band % every === 0);
    },
  };
}

// The place of the first number that is at least `value`, or else of the last. They ascend.
function placeOf(numbers, value) {
  let [low, high] = [0, numbers.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] < value)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

function nearestPlace(numbers, value) {
  const place = placeOf(numbers, value);
  return place > 0 && value - numbers[place - 1] < numbers[place] - value ? place - 1 : place;
}

// Straight lines through the points, continued past both ends.
function interpolate(xs, ys, x) {
  if (xs.length < 2) return ys[0] ?? 0;
  const at = Math.max(1, placeOf(xs, x));
  return ys[at - 1] + (ys[at] - ys[at - 1]) * ((x - xs[at - 1]) / (xs[at] - xs[at - 1] || 1));
}

// Of the finite numbers in some lists.
function extent(lists) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists) {
    for (const value of list) {
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  return [low, high];
}

const COLORS =
    ['#2f6fde', '#e8710a', '#14997a', '#d23f77', '#8a5cd6', '#b8960c', '#2aa7c9', '#7d8797'];
const DASHES = ['none', '6 3', '2 2', '9 3 2 3'];

// A function from 0..1 to [red, green, blue], through these colours.
function ramp(...stops) {
  const shares = stops.map((_, index) => index / (stops.length - 1));
  const channels = [16, 8, 0].map((shift) => stops.map((stop) => (stop >> shift) & 255));
  const table = Array.from(
      {length: 256},
      (_, level) =>
          channels.map((channel) => Math.round(interpolate(shares, channel, level / 255))));
  return (share) => table[Math.round(255 * Math.min(1, Math.max(0, share)))];
}
const RAMPS = {
  rising: ramp(0x2b1a5e, 0x35609b, 0x1f9a8e, 0x7cc95a, 0xf7e13b),
  ordered: ramp(0x5b4bc4, 0x2f86c9, 0x1fa58c, 0x86b92e, 0xe8a10a),
  balance: ramp(0x1d4f9c, 0x74a9dd, 0xf4f3f0, 0xee9465, 0xab1f2b),
};
const cssColor = (channels) => `rgb(${channels})`;
