// Draws a page's charts from the data that report/plots.py wrote. They share one x axis, and zoom together.
"use strict";

const BUCKETS = 300; // stretches of the visible steps, each drawn as its lowest and highest value
const DOTS = 60; // with no more points than this, each is shown
const WARM_UP = 0.04; // the share of a long run in which its loss may lie above the chart
const ROW = 0.075; // of a chart's height, for a line of phases' names
const COLOURS = ["#2f74d0", "#e07b00", "#1f9d5b", "#d1433b", "#9467bd", "#17a2b8", "#d45fb0", "#8c6d31", "#7f7f7f"];
const DASHES = ["solid", "dashed", "dotted"];
const UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];
const numbers = (notation) => new Intl.NumberFormat("en", { notation, maximumSignificantDigits: 9 });
const NUMBERS = { compact: numbers("compact"), standard: numbers("standard") };
const TOUCH = matchMedia("(pointer: coarse)").matches; // a drag must then scroll the page

// BokehJS 3 takes a button that is held for 0.3 s as a long press, and ignores the drag that follows.
try { Bokeh.require("core/ui_gestures").UIGestures.press_threshold = 60000; } catch { /* another version still draws */ }

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const written = (value) => String(Number(value.toPrecision(6)));
const short = (value) => (Math.abs(value) < 1e-3 && value ? Number(value.toPrecision(6)).toExponential() : NUMBERS.standard.format(value));

function decode([size, text]) {
  const bytes = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  return size === 8 ? new Float64Array(bytes.buffer) : new Float32Array(bytes.buffer);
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
// Where each stretch has many, also their means.
function visible(xs, ys, range) {
  const first = Math.max(search(xs, range[0]) - 1, 0), end = Math.min(search(xs, range[1]) + 1, xs.length);
  const size = Math.ceil((end - first) / BUCKETS), kept = new Set([first, end - 1]), means = { x: [], y: [] };
  for (let start = first; start < end; start += size) {
    const stop = Math.min(start + size, end);
    let low = -1, high = -1, gap = -1, sum = 0;
    for (let i = start; i < stop; i++) {
      sum += ys[i];
      if (!Number.isFinite(ys[i])) gap = i;
      else if (low < 0) low = high = i;
      else if (ys[i] < ys[low]) low = i;
      else if (ys[i] > ys[high]) high = i;
    }
    for (const i of [low, high, gap]) if (i >= 0) kept.add(i);
    if (size > 4) means.x.push(xs[(start + stop) >> 1]), means.y.push(sum / (stop - start));
  }
  return { kept: [...kept].sort((a, b) => a - b), means };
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

// The page's data, on the x axis that is chosen.
class Axis {
  constructor(data, name) {
    this.rulers = data.rulers;
    this.columns = data.columns.map(decode);
    this.name = name;
    this.placed = new Map();
    const longest = Math.max(0, ...this.rulers.map((ruler) => this.columns[ruler.seconds?.[1]]?.at(-1) ?? 0));
    const [time, unit] = UNITS.find(([, seconds]) => longest >= 3 * seconds) ?? UNITS.at(-1);
    this.labels = { steps: "step", tokens: "tokens", seconds: time };
    this.unit = unit;
  }

  place(step, run) {
    if (this.name === "steps") return step;
    const ruler = this.rulers[run][this.name], steps = this.columns[ruler[0]], to = this.columns[ruler[1]];
    const i = Math.min(search(steps, step), steps.length - 1);
    const x = i && steps[i] > step ? to[i - 1] + ((to[i] - to[i - 1]) * (step - steps[i - 1])) / (steps[i] - steps[i - 1]) : to[i];
    return this.name === "seconds" ? x / this.unit : x;
  }

  xs(curve) {
    const key = `${this.name} ${curve.run} ${curve.steps}`, steps = this.columns[curve.steps];
    if (this.name === "steps") return steps;
    if (!this.placed.has(key)) this.placed.set(key, new Float64Array(steps).map((step) => this.place(step, curve.run)));
    return this.placed.get(key);
  }

  // What to draw of a curve in a range of x, and the means of its stretches.
  points(curve, range) {
    const xs = this.xs(curve), [steps, ys, errors] = [curve.steps, curve.values, curve.errors].map((i) => this.columns[i]);
    const { kept, means } = visible(xs, ys, range), error = (i) => errors?.[i] || 0, each = (read) => kept.map(read);
    const text = (i) => `${written(ys[i])}${error(i) ? ` ± ${error(i).toPrecision(2)}` : ""} at step ${steps[i]}`;
    const ends = { low: each((i) => ys[i] - error(i)), high: each((i) => ys[i] + error(i)) };
    return [{ x: each((i) => xs[i]), y: each((i) => ys[i]), text: each(text), ...ends }, curve.isWhole ? means : { x: [], y: [] }];
  }
}

// The heights that a chart must hold. A loss begins far above the rest, which its first fall would flatten.
function heightsOf(points, xs, fallsAtFirst) {
  const all = [...points.low, ...points.high];
  if (!fallsAtFirst || xs.length < DOTS || points.x[0] > xs[0]) return all;
  const from = xs[0] + WARM_UP * (points.x.at(-1) - xs[0]), later = points.y.filter((y, i) => points.x[i] >= from && Number.isFinite(y));
  const [top, bottom] = [Math.max(...later), Math.min(...later)];
  return later.length ? all.filter((y) => y <= top + (top - bottom) / 4) : all;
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

// One chart. `view` is what the charts share. Returns the function that redraws it.
function chart(element, plot, log, view) {
  const { axis, phases, hidden } = view, marks = plot.hasMarks ? view.marks : [];
  const [xRange, yRange] = [0, 1].map(() => new Bokeh.Range1d({ start: 1, end: 10 }));
  const field = (name) => ({ field: name }), xy = { x: field("x"), y: field("y") };
  const figure = Bokeh.Plotting.figure({
    height: 230, sizing_mode: "stretch_width", min_border_left: 56, min_border_right: 20, x_range: xRange, y_range: yRange,
    y_axis_type: log ? "log" : "linear", tools: TOUCH ? [] : "xbox_zoom", toolbar_location: null,
    background_fill_color: null, border_fill_color: null, outline_line_color: null,
  });
  figure.extra_y_ranges = { whole: new Bokeh.Range1d({ start: 0, end: 1 }) };
  const tell = (renderer, label, mode) => figure.add_tools(
    new Bokeh.HoverTool({ renderers: [renderer], tooltips: [[label, "@text"]], mode, line_policy: "nearest", limit: 3 }),
  );
  const curves = plot.curves.map((curve) => {
    const source = new Bokeh.ColumnDataSource({ data: { x: [], y: [], text: [], low: [], high: [] } });
    const means = new Bokeh.ColumnDataSource({ data: { x: [], y: [] } });
    const color = curve.isReference ? css("--soft") : COLOURS[curve.run % COLOURS.length];
    const style = { color, line_dash: DASHES[curve.isReference ? 1 : Math.floor(curve.run / COLOURS.length) % 3], line_width: 1.5 };
    const line = figure.line({ ...xy, source, ...style, name: "curve" }), parts = [line];
    if (axis.columns[curve.steps].length > 4 * BUCKETS) parts.push(figure.line({ ...xy, source: means, ...style }));
    if (curve.errors !== null) parts.push(figure.segment({ x0: xy.x, x1: xy.x, y0: field("low"), y1: field("high"), source, color, line_alpha: 0.6, name: "errors" }));
    // With many runs, only the one under the pointer is told.
    tell(line, plot.curves.length > 1 ? curve.name : "", plot.curves.length > 4 ? "mouse" : "vline");
    return { curve, source, means, line, parts, dots: figure.scatter({ ...xy, source, color, size: 3 }) };
  });
  const events = new Bokeh.ColumnDataSource({ data: { x: [], text: [] } });
  if (marks.length) {
    const style = { source: events, color: css("--bad"), y_range_name: "whole" };
    figure.segment({ x0: field("x"), x1: field("x"), y0: 0, y1: 1, line_alpha: 0.25, ...style });
    tell(figure.scatter({ x: field("x"), y: 0.02, marker: "triangle", size: 9, ...style }), "", "mouse");
  }
  const starts = new Bokeh.ColumnDataSource({ data: { x: [], y: [], text: [], color: [], align: [] } });
  if (phases.length) {
    const style = { source: starts, y_range_name: "whole" };
    figure.segment({ x0: field("x"), x1: field("x"), y0: 0, y1: 1, color: css("--soft"), line_alpha: 0.5, ...style });
    if (plot.hasMarks) figure.text({ ...xy, text: field("text"), text_color: field("color"), text_font_size: "11px", text_baseline: "top", text_align: field("align"), name: "phases", ...style });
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
  across.formatter.doFormat = (ticks) => ticks.map(NUMBERS[axis.name === "tokens" ? "compact" : "standard"].format);
  if (!log) figure.left[0].formatter.doFormat = (ticks) => ticks.map(short);
  across.ticker.desired_num_ticks = 4;
  for (const grid of figure.center.filter((each) => each instanceof Bokeh.Grid)) grid.grid_line_color = faint;

  function redraw() {
    let heights = plot.reference ? [plot.reference[0]] : [];
    for (const { curve, source, means, line, parts, dots } of curves) {
      [source.data, means.data] = axis.points(curve, view.range);
      for (const part of parts) part.visible = !hidden.has(curve.run);
      line.glyph.line_alpha = means.data.x.length ? 0.4 : 1;
      dots.visible = line.visible && source.data.x.length <= DOTS;
      if (line.visible) heights = heights.concat(heightsOf(source.data, axis.xs(curve), plot.fallsAtFirst));
    }
    const shown = marks.filter((mark) => !hidden.has(mark.run)), [start, end] = extent(heights, log, plot.fromZero);
    events.data = { x: shown.map((mark) => axis.place(mark.step, mark.run)), text: shown.map((mark) => mark.label) };
    starts.data = labels(phases.filter((phase) => !hidden.has(phase.run)), axis, view.range, element.clientWidth - 76);
    const free = plot.hasMarks ? Math.max(Math.min(1, ...starts.data.y.map((y) => y - ROW)), 0.5) : 1; // the curves stay below the names
    xRange.setv({ start: view.range[0], end: view.range[1] });
    yRange.setv({ start, end: log ? start * (end / start) ** (1 / free) : start + (end - start) / free });
    across.axis_label = axis.labels[axis.name];
  }

  redraw();
  xRange.change.connect(() => {
    if (xRange.start !== view.range[0] || xRange.end !== view.range[1]) view.show([xRange.start, xRange.end]);
  });
  element.figure = figure;
  return { redraw, shown: Bokeh.Plotting.show(figure, element) };
}

async function setUp() {
  const data = JSON.parse(document.getElementById("charts").textContent), across = document.getElementById("across");
  const axis = new Axis(data, across?.value ?? "steps"), all = data.charts.flat().flatMap((plot) => plot.curves), charts = [];
  const redraw = () => charts.forEach((each) => each.redraw());
  const show = (range) => { view.range = range; queueMicrotask(redraw); };
  const ends = ({ steps, run }) => [0, -1].map((i) => axis.place(axis.columns[steps].at(i), run));
  const whole = () => extent(all.flatMap(ends), false, false);
  const showAll = () => show(whole()), view = { axis, marks: data.marks, phases: data.phases, hidden: new Set(), range: whole(), show };

  document.getElementById("show-all").addEventListener("click", showAll);
  across?.addEventListener("change", () => { axis.name = across.value; showAll(); });
  for (const box of document.querySelectorAll("[data-run]")) {
    const run = Number(box.dataset.run);
    box.style.accentColor = COLOURS[run % COLOURS.length];
    box.addEventListener("change", () => { box.checked ? view.hidden.delete(run) : view.hidden.add(run); redraw(); });
  }
  for (const figure of document.querySelectorAll("[data-chart]")) {
    const plots = data.charts[figure.dataset.chart], log = figure.querySelector("input"), menu = figure.querySelector("select");
    const make = () => chart(figure.querySelector(".chart"), plots[menu?.selectedIndex ?? 0], log.checked, view);
    const index = charts.push(make()) - 1;
    figure.querySelector("figcaption").addEventListener("change", () => { // a figure's scale is fixed when it is made
      const before = charts[index].shown;
      charts[index] = make();
      before.then((each) => each.remove());
    });
    await new Promise((resolve) => setTimeout(resolve)); // so that the first charts show while the rest are made
  }
  // Not a view's `ready`: in BokehJS 3.9 that never resolves once a pending paint has been replaced by a sooner one.
  const views = await Promise.all(charts.map((each) => each.shown));
  while (!views.every((each) => each.has_finished())) await new Promise(requestAnimationFrame);
  requestAnimationFrame(() => { document.body.dataset.drawnMs = Math.round(performance.now()); });
}

setUp();
