// The axes of a chart, its tooltip, and zooming by dragging.

const tip = document.getElementById('tip');

// `rows` are [label, value, the line that it belongs to, if any].
function showTip(event, {title, rows}) {
  tip.replaceChildren(
      html('b', {}, title),
      ...rows.map(
          ([label, value, line]) => html(
              'div', {}, html('span', {}, line ? swatch(line) : '', label), html('b', {}, value))));
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + size + 20 > room ? at - size - 14 : at + 14);
  tip.style.left = beside(event.clientX, tip.offsetWidth, document.body.clientWidth) + 'px';
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight) + 'px';
}

function followPointer(picture, inner, box, {x, y, describe}) {
  const cursor = svg('path', {class: 'cursor'});
  const brush = svg('rect', {class: 'brush', height: box.height});
  inner.append(cursor, brush);
  const within = (share) => Math.min(1, Math.max(0, share));
  const sharesOf = (event) => {
    const {left, top} = picture.getBoundingClientRect();
    return [
      within((event.clientX - left - box.left) / box.width),
      within(1 - (event.clientY - top - box.top) / box.height)
    ];
  };
  let start = null;
  picture.onpointerdown = (event) => {
    if (!x.zooms || event.button !== 0) return;
    [start] = sharesOf(event);
    picture.setPointerCapture(event.pointerId);
  };
  picture.onpointermove = (event) => {
    const [across, up] = sharesOf(event);
    cursor.setAttribute('d', `M${across * box.width} 0v${box.height}`);
    if (start !== null) {
      filled(
          brush,
          {x: Math.min(start, across) * box.width, width: Math.abs(start - across) * box.width},
          []);
    }
    const found = describe(x.value(across), y.value(up));
    if (found)
      showTip(event, found);
    else
      tip.hidden = true;
  };
  picture.onpointerleave = () => {
    tip.hidden = true;
    cursor.removeAttribute('d');
    brush.removeAttribute('width');
    start = null;
  };
  picture.onpointerup = (event) => {
    const ends = [start ?? 0, sharesOf(event)[0]].sort((a, b) => a - b);
    const dragged = start !== null && (ends[1] - ends[0]) * box.width > 6;
    picture.onpointerleave();
    if (dragged) show({zoom: ends.map(x.value)});
  };
  picture.ondblclick = () => x.zooms && show({zoom: null});
}

// `paint(width, height)` gives what goes within the axes, and `describe(x, y)` a tooltip.
function framed(width, chart) {
  const {x, y, height = 200, rowHeight = 40, grid = true, paint} = chart;
  const rows = y.ticks((height - 30) / rowHeight);
  const left = Math.max(44, 12 + 6.4 * Math.max(0, ...rows.map(([, label]) => label.length)));
  const box = {
    left: Math.round(left),
    top: 8,
    width: Math.max(1, Math.round(width - left - 14)),
    height: height - 32
  };
  const picture = svg('svg', {width, height, role: 'img'});
  for (const [value, label] of rows) {
    const at = box.top + Math.round((1 - y.share(value)) * box.height) + 0.5;
    if (grid) picture.append(svg('path', {class: 'grid', d: `M${box.left} ${at}h${box.width}`}));
    picture.append(svg('text', {x: box.left - 7, y: at + 4, 'text-anchor': 'end'}, label));
  }
  const bottom = box.top + box.height + 0.5;
  for (const [value, label] of x.ticks(box.width / 70)) {
    const at = box.left + Math.round(x.share(value) * box.width) + 0.5;
    const fitting = Math.min(at, width - 3.4 * label.length);
    picture.append(
        svg('path', {class: 'axis', d: `M${at} ${bottom}v4`}),
        svg('text', {x: fitting, y: bottom + 16, 'text-anchor': 'middle'}, label));
  }
  // An inner picture cuts off what reaches past it. It has some room for the width of lines.
  const inner =
      svg('svg', {
        x: box.left - 3,
        y: box.top - 3,
        width: box.width + 6,
        height: box.height + 6,
        viewBox: `-3 -3 ${box.width + 6} ${box.height + 6}`,
      },
          ...paint(box.width, box.height));
  picture.append(svg('path', {class: 'axis', d: `M${box.left} ${bottom}h${box.width}`}), inner);
  followPointer(picture, inner, box, chart);
  return picture;
}

const nothingToShow = () => [html('p', {class: 'empty'}, 'Nothing was recorded here')];
