// Draws each .plots block of a page from the data that report/plots.py wrote. All its charts share one x axis and zoom.
"use strict";

const BUCKETS = 300; // stretches of the visible steps, each drawn as its lowest and highest value
const DOTS = 60; // with no more points than this, each is shown
const ROW = 0.075; // of a chart's height, for a line of phases' names
const COLOURS = ["#2f74d0", "#e07b00", "#1f9d5b", "#d1433b", "#9467bd", "#17a2b8", "#d45fb0", "#8c6d31", "#7f7f7f"];
const DASHES = ["solid", "dashed", "dotted"];
const UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const written = (value) => String(Number(value.toPrecision(6)));

function decode(text) {
  if (Uint8Array.fromBase64) return new Float32Array(Uint8Array.fromBase64(text).buffer);
  return new Float32Array(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
}

// The first index whose value is at least x.
function search(values, x) {
  let low = 0, high = values.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The indices to draw between two x, with a neighbour on each side. No spike and no gap is lost.
function visible(xs, ys, range) {
  const first = Math.max(search(xs, range[0]) - 1, 0), end = Math.min(search(xs, range[1]) + 1, xs.length);
  const size = Math.ceil((end - first) / BUCKETS), kept = new Set([first, end - 1]);
  for (let start = first; start < end; start += size) {
    let low = -1, high = -1, gap = -1;
    for (let i = start; i < Math.min(start + size, end); i++) {
      if (!Number.isFinite(ys[i])) gap = i;
      else if (low < 0) low = high = i;
      else if (ys[i] < ys[low]) low = i;
      else if (ys[i] > ys[high]) high = i;
    }
    for (const i of [low, high, gap]) if (i >= 0) kept.add(i);
  }
  return [...kept].sort((a, b) => a - b);
}

// The y range that holds the values, with a margin.
function extent(values, log, fromZero) {
  const shown = values.filter((y) => Number.isFinite(y) && (!log || y > 0)).map((y) => (log ? Math.log10(y) : y));
  if (!shown.length) return [1, 10];
  const low = shown.reduce((a, b) => Math.min(a, b), fromZero && !log ? 0 : Infinity);
  const high = shown.reduce((a, b) => Math.max(a, b), fromZero && !log ? 0 : -Infinity);
  const margin = (high - low) / 20 || Math.abs(high) / 10 || 1, ends = [low - margin, high + margin];
  return log ? ends.map((y) => 10 ** y) : ends;
}

// A block's data, on the x axis that is chosen.
class Axis {
  constructor(data) {
    this.rulers = data.rulers;
    this.columns = data.columns.map(decode);
    this.name = "steps";
    this.placed = new Map();
    const longest = Math.max(0, ...this.rulers.map((ruler) => this.columns[ruler.seconds]?.at(-1) ?? 0));
    const [time, unit] = UNITS.find(([, seconds]) => longest >= 3 * seconds) ?? UNITS.at(-1);
    this.labels = { steps: data.label, tokens: "tokens", seconds: time };
    this.unit = unit;
  }

  place(step, run) {
    if (this.name === "steps") return step;
    const steps = this.columns[this.rulers[run].steps], to = this.columns[this.rulers[run][this.name]];
    const i = Math.min(search(steps, step), steps.length - 1);
    const x = i ? to[i - 1] + (to[i] - to[i - 1]) * Math.min((step - steps[i - 1]) / (steps[i] - steps[i - 1]), 1) : to[0];
    return this.name === "seconds" ? x / this.unit : x;
  }

  xs(curve) {
    const key = `${this.name} ${curve.run} ${curve.steps}`, steps = this.columns[curve.steps];
    if (this.name === "steps") return steps;
    if (!this.placed.has(key)) this.placed.set(key, steps.map((step) => this.place(step, curve.run)));
    return this.placed.get(key);
  }

  points(curve, range) {
    const xs = this.xs(curve), ys = this.columns[curve.values], kept = visible(xs, ys, range);
    const step = (i) => `${this.labels.steps} ${this.columns[curve.steps][i]}`;
    return { x: kept.map((i) => xs[i]), y: kept.map((i) => ys[i]), text: kept.map((i) => `${written(ys[i])} at ${step(i)}`) };
  }
}

// Where each phase's name goes. Late phases are short, so a name that would cover another, or leave the chart, moves.
function labels(phases, axis, [left, right], width) {
  const perLetter = (6.5 * (right - left)) / Math.max(width, 100), rows = [], data = { x: [], y: [], text: [], color: [], align: [] };
  for (const [x, { name, run }] of phases.map((phase) => [axis.place(phase.step, phase.run), phase]).sort((a, b) => a[0] - b[0])) {
    if (x > right) break;
    if (x < left) continue;
    const size = (name.length + 1) * perLetter, fits = x + size <= right, from = fits ? x : x - size;
    let row = rows.findIndex((end) => end <= from);
    if (row < 0) row = rows.length;
    rows[row] = from + size;
    const entry = { x, y: 0.99 - ROW * row, text: fits ? ` ${name}` : `${name} `, color: COLOURS[run % COLOURS.length], align: fits ? "left" : "right" };
    for (const key in entry) data[key].push(entry[key]);
  }
  return data;
}

// One chart. `view` is what the charts of a block share. Returns the function that redraws it.
function chart(element, plot, log, view) {
  const { axis, marks, phases, hidden } = view, [xRange, yRange] = [0, 1].map(() => new Bokeh.Range1d({ start: 1, end: 10 }));
  const field = (name) => ({ field: name }), xy = { x: field("x"), y: field("y") };
  const figure = Bokeh.Plotting.figure({
    height: 230, sizing_mode: "stretch_width", min_border_left: 56, min_border_right: 20, x_range: xRange, y_range: yRange,
    y_axis_type: log ? "log" : "linear", tools: "xbox_zoom", toolbar_location: null,
    background_fill_color: null, border_fill_color: null, outline_line_color: null,
  });
  figure.extra_y_ranges = { whole: new Bokeh.Range1d({ start: 0, end: 1 }) };
  const tell = (renderer, label, mode) => figure.add_tools(
    new Bokeh.HoverTool({ renderers: [renderer], tooltips: [[label, "@text"]], mode, line_policy: "nearest", limit: 3 }),
  );
  const curves = plot.curves.map((curve) => {
    const source = new Bokeh.ColumnDataSource({ data: { x: [], y: [], text: [] } });
    const color = COLOURS[curve.run % COLOURS.length], line_dash = DASHES[Math.floor(curve.run / COLOURS.length) % 3];
    const line = figure.line({ ...xy, source, color, line_dash, line_width: 1.5 });
    // With many runs, only the one under the pointer is told.
    tell(line, plot.curves.length > 1 ? curve.name : "", plot.curves.length > 4 ? "mouse" : "vline");
    return { curve, source, line, dots: figure.scatter({ ...xy, source, color, size: 3 }) };
  });
  const events = new Bokeh.ColumnDataSource({ data: { x: [], text: [] } });
  if (marks.length) {
    const style = { source: events, color: css("--bad"), y_range_name: "whole" };
    figure.segment({ x0: field("x"), x1: field("x"), y0: 0, y1: 1, line_dash: "dotted", ...style });
    tell(figure.scatter({ x: field("x"), y: 0.98, marker: "inverted_triangle", size: 10, ...style }), "", "mouse");
  }
  const starts = new Bokeh.ColumnDataSource({ data: { x: [], y: [], text: [], color: [], align: [] } });
  if (phases.length) {
    const style = { source: starts, y_range_name: "whole" };
    figure.segment({ x0: field("x"), x1: field("x"), y0: 0, y1: 1, color: css("--soft"), line_alpha: 0.5, ...style });
    figure.text({ ...xy, text: field("text"), text_color: field("color"), text_font_size: "11px", text_baseline: "top", text_align: field("align"), name: "phases", ...style });
  }
  if (plot.reference) {
    const style = { line_color: css("--good"), line_dash: "dashed", line_width: 1.4 };
    figure.add_layout(new Bokeh.Span({ location: plot.reference[0], dimension: "width", ...style }));
  }
  const [across] = figure.below, soft = css("--soft"), faint = css("--line");
  for (const each of [across, ...figure.left]) {
    each.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_label_text_color: soft });
  }
  across.setv({ axis_label_text_color: soft, axis_label_text_font_style: "normal", axis_label_standoff: 0 });
  across.ticker.desired_num_ticks = 4;
  for (const grid of figure.center.filter((each) => each instanceof Bokeh.Grid)) grid.grid_line_color = faint;

  function redraw() {
    let heights = plot.reference ? [plot.reference[0]] : [];
    for (const { curve, source, line, dots } of curves) {
      const points = (source.data = axis.points(curve, view.range));
      line.visible = !hidden.has(curve.run);
      dots.visible = line.visible && points.x.length <= DOTS;
      if (line.visible) heights = heights.concat(points.y);
    }
    const shown = marks.filter((mark) => !hidden.has(mark.run)), [start, end] = extent(heights, log, plot.fromZero);
    events.data = { x: shown.map((mark) => axis.place(mark.step, mark.run)), text: shown.map((mark) => mark.label) };
    starts.data = labels(phases.filter((phase) => !hidden.has(phase.run)), axis, view.range, element.clientWidth - 76);
    const free = Math.max(Math.min(1, ...starts.data.y.map((y) => y - ROW)), 0.5); // the curves stay below the names
    xRange.setv({ start: view.range[0], end: view.range[1] });
    yRange.setv({ start, end: log ? start * (end / start) ** (1 / free) : start + (end - start) / free });
    across.axis_label = axis.labels[axis.name];
    across.formatter = new Bokeh.NumeralTickFormatter({ format: axis.name === "tokens" ? "0.[000]a" : "0,0.[000]" });
  }

  redraw();
  xRange.change.connect(() => {
    if (xRange.start !== view.range[0] || xRange.end !== view.range[1]) view.show([xRange.start, xRange.end]);
  });
  element.figure = figure;
  return { redraw, shown: Bokeh.Plotting.show(figure, element) };
}

async function setUp(block) {
  const data = JSON.parse(block.querySelector("script").textContent), axis = new Axis(data);
  const all = data.plots.flatMap((plot) => plot.curves), charts = [];
  const redraw = () => charts.forEach((each) => each.redraw());
  const show = (range) => { view.range = range; queueMicrotask(redraw); };
  const whole = () => extent(all.flatMap((curve) => [axis.xs(curve)[0], axis.xs(curve).at(-1)]), false, false);
  const showAll = () => show(whole()), view = { axis, marks: data.marks, phases: data.phases, hidden: new Set(), range: whole(), show };

  block.querySelector("button").addEventListener("click", showAll);
  block.querySelector("select")?.addEventListener("change", (event) => { axis.name = event.target.value; showAll(); });
  for (const box of block.querySelectorAll("[data-run]")) {
    const run = Number(box.dataset.run);
    box.style.accentColor = COLOURS[run % COLOURS.length];
    box.addEventListener("change", () => { box.checked ? view.hidden.delete(run) : view.hidden.add(run); redraw(); });
  }
  block.querySelectorAll("figure").forEach((figure, index) => {
    const log = figure.querySelector("input"), make = () => chart(figure.querySelector(".chart"), data.plots[index], log.checked, view);
    charts.push(make());
    log.addEventListener("change", async () => { // a figure's scale is fixed when it is made
      (await charts[index].shown).remove();
      charts[index] = make();
    });
  });
  // Not a view's `ready`: in BokehJS 3.9 that never resolves once a pending paint has been replaced by a sooner one.
  const views = await Promise.all(charts.map((each) => each.shown));
  while (!views.every((each) => each.has_finished())) await new Promise(requestAnimationFrame);
}

Promise.all([...document.querySelectorAll(".plots[data-charts]")].map(setUp)).then(() => {
  requestAnimationFrame(() => { document.body.dataset.drawnMs = Math.round(performance.now()); });
});
