// Heat maps of the experts' load.

function expertLoadCards(run) {
  if (!run.load) return [];
  const {layers, experts, ends} = run.load;
  const cells = bytesOf(run.load.cells);
  const loadOf = (column, cell) => {
    const level = cells[column * layers * experts + cell];
    return level === 0 ? 0 : 2 ** ((level - 128) / 32);
  };
  const stepsOf = (column, lastColumn = column) => {
    const [first, last] = [column > 0 ? ends[column - 1] + 1 : run.firstStep, ends[lastColumn]];
    return (first < last ? `steps ${FORMATS.whole(first)} to ` : 'step ') + FORMATS.whole(last);
  };
  const nameOfCell = (cell) => `MoE layer ${Math.floor(cell / experts)}, expert ${cell % experts}`;

  // All layers at once, if each expert then still has a pixel.
  const stacks = layers > 1 && layers * experts <= 256;
  const names = numbersTo(layers).map((number) => `MoE layer ${number}`);
  const layer = chooser('Layer', stacks ? ['All layers', ...names] : names);
  const height = heightFor(stacks ? layers * experts : Math.max(layers, experts));
  const overTime = (width) => {
    const x = timeAxis();
    const chosen = layer.selectedIndex - (stacks ? 1 : 0);
    const first = Math.max(0, chosen) * experts;
    const columnOf = (at) => placeOf(ends, x.toStep(run, at));
    return heatMap(width, {
      x,
      height,
      rows: chosen >= 0 ? numbersTo(experts) :
                          numbersTo(layers * experts)
                              .map((cell) => `${Math.floor(cell / experts)}:${cell % experts}`),
      columnAt(at) {
        const [step, column] = [x.toStep(run, at), columnOf(at)];
        return run.firstStep - 1 <= step && step <= ends.at(-1) ?
            (row) => loadOf(column, first + row) :
            undefined;
      },
      shading: LOAD_SHADING,
      title: (at, row) => `${nameOfCell(first + row)}, ${stepsOf(columnOf(at))}`,
    });
  };

  const atTheEnd = (width) => {
    const x = timeAxis();
    const [start, last] = [x.low, x.high].map((at) => placeOf(ends, x.toStep(run, at)));
    const first = last - Math.floor((last - start) / 10);
    const meanLoad = (cell) =>
        numbersTo(last - first + 1).reduce((sum, index) => sum + loadOf(first + index, cell), 0) /
        (last - first + 1);
    const loads = numbersTo(layers * experts).map(meanLoad);
    return heatMap(width, {
      x: bandScale(numbersTo(experts)),
      height,
      rows: numbersTo(layers).map((number) => `layer ${number}`),
      columnAt: (expert) => (row) => loads[row * experts + expert],
      shading: LOAD_SHADING,
      title: (expert, row) => `${nameOfCell(row * experts + expert)}, ${stepsOf(first, last)}`,
    });
  };

  return grid(
      [
        card(
            'Expert load over time', 'A row for each expert' + (stacks ? ', as layer:expert' : ''),
            overTime, [layer]),
        card(
            'Expert load at the end',
            'Over the last tenth of the steps in view. A column for each expert', atTheEnd),
      ],
      'wide');
}
