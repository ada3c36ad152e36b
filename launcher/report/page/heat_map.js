// Grids of colours. A shading is {name, ramp, share, text, ends}: `share` takes a value to 0..1,
// and `ends` labels the key. It may give some values a `color` off the ramp, with an `extra` key.

const heightFor = (rows) => Math.max(188, Math.min(340, 32 + 14 * rows));

// `columnAt(x)` gives a function from a row's number to its value. Either result may be undefined.
// The first row is on top.
function heatMap(width, {x, rows, columnAt, shading, title, height = heightFor(rows.length)}) {
  const colorOf = (value) => shading.color?.(value) ?? shading.ramp(shading.share(value));
  const paint = (across, down) => {
    const canvas = html('canvas', {width: across, height: rows.length});
    const image = new ImageData(across, rows.length);
    for (let pixel = 0; pixel < across; ++pixel) {
      const column = columnAt(x.value((pixel + 0.5) / across));
      for (let row = 0; column && row < rows.length; ++row) {
        const value = column(row);
        if (value === undefined) continue;
        const offset = 4 * (row * across + pixel);
        image.data.set(colorOf(value), offset);
        image.data[offset + 3] = 255;
      }
    }
    canvas.getContext('2d').putImageData(image, 0, 0);
    return [
      svg('image',
          {href: canvas.toDataURL(), width: across, height: down, preserveAspectRatio: 'none'}),
      ...(across / x.bands >= 42 && down / rows.length >= 18 ? cellTexts(across, down) : [])
    ];
  };
  const cellTexts = (across, down) => numbersTo(x.bands).flatMap((band) => rows.map((_, row) => {
    const value = columnAt(band)(row);
    const ink = colorOf(value)[1] < 130 ? '#fff' : '#1b2230';
    const place = {x: x.share(band) * across, y: ((row + 0.5) / rows.length) * down + 4};
    return svg(
        'text', {...place, 'text-anchor': 'middle', style: `fill: ${ink}`}, shading.text(value));
  }));
  const upwards = bandScale(rows);
  const y = {
    ...upwards,
    share: (row) => 1 - upwards.share(row),
    value: (share) => upwards.value(1 - share)
  };
  const describe = (at, row) => {
    const value = columnAt(at)?.(row);
    return value === undefined ?
        null :
        {title: title(at, row), rows: [[shading.name, shading.text(value)]]};
  };
  return [
    framed(width, {x, y, height, rowHeight: 13, grid: false, paint, describe}), shadingKey(shading)
  ];
}

function shadingKey({ramp: colors, ends, extra}) {
  const stops = [0, 0.25, 0.5, 0.75, 1].map((share) => cssColor(colors(share)));
  const bar = html('span', {class: 'ramp', style: `background: linear-gradient(90deg, ${stops})`});
  const more =
      extra ? [html('span', {style: 'margin-left: 12px'}, swatch(extra), extra.label)] : [];
  return html('div', {class: 'legend shades'}, ends[0], bar, ends[1], ...more);
}

const numbersTo = (length) => Array.from({length}, (_, index) => index);

// For a load as a multiple of the even load.
const LOAD_SHADING = {
  name: 'of an even load',
  ramp: RAMPS.balance,
  share: (load) => 0.5 + Math.log2(load) / 4,
  color: (load) => (load === 0 ? [16, 16, 20] : undefined),
  text(load) {
    if (load === 0) return 'no rows';
    return load < 0.07 ? '<0.07×' : significant(load, load < 1 ? 2 : 3) + '×';
  },
  ends: ['¼ of even', '4 times'],
  extra: {color: '#101014', label: 'no rows'},
};
