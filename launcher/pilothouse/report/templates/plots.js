// Draws each .plots block of a page from the data that report/plots.py wrote. All its charts share one x axis and zoom.
"use strict";

const BUCKETS = 500; // stretches of the visible steps, each drawn as its lowest and highest value
const DOTS = 60; // with no more points than this, each is shown
const COLOURS = ["#2f74d0", "#e07b00", "#1f9d5b", "#d1433b", "#9467bd", "#17a2b8", "#d45fb0", "#8c6d31", "#7f7f7f"];
const DASHES = ["solid", "dash", "dot"];
const UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Plotly reads a few HTML tags in any text, links among them.
const plain = (text) => text.replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`);
const wrapped = (text) => text.match(/.{1,48}(\s|$)|.{1,48}/g).map(plain).join("<br>");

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
  const first = range ? Math.max(search(xs, range[0]) - 1, 0) : 0;
  const end = range ? Math.min(search(xs, range[1]) + 1, xs.length) : xs.length;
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

function setUp(block) {
  const data = JSON.parse(block.querySelector("script").textContent);
  const columns = data.columns.map(decode), figures = [...block.querySelectorAll("figure")];
  const several = data.plots.some((plot) => plot.curves.length > 1);
  const longest = Math.max(0, ...data.rulers.map((ruler) => columns[ruler.seconds]?.at(-1) ?? 0));
  const [timeLabel, timeUnit] = UNITS.find(([, unit]) => longest >= 3 * unit) ?? UNITS.at(-1);
  const placed = new Map(), hidden = new Set();
  let axis = "steps", range = null;

  function place(step, run) {
    if (axis === "steps") return step;
    const steps = columns[data.rulers[run].steps], to = columns[data.rulers[run][axis]];
    const i = Math.min(search(steps, step), steps.length - 1), before = Math.max(i - 1, 0);
    const share = Math.min((step - steps[before]) / (steps[i] - steps[before]), 1);
    const x = i ? to[before] + (to[i] - to[before]) * share : to[0];
    return axis === "seconds" ? x / timeUnit : x;
  }

  function xsOf(curve) {
    const key = `${axis} ${curve.run} ${curve.steps}`, steps = columns[curve.steps];
    if (!placed.has(key)) placed.set(key, axis === "steps" ? steps : steps.map((step) => place(step, curve.run)));
    return placed.get(key);
  }

  function line(curve) {
    const xs = xsOf(curve), ys = columns[curve.values], kept = visible(xs, ys, range);
    return {
      x: kept.map((i) => xs[i]),
      y: kept.map((i) => (Number.isFinite(ys[i]) ? ys[i] : null)),
      customdata: kept.map((i) => columns[curve.steps][i]),
      name: plain(curve.name),
      mode: kept.length > DOTS ? "lines" : "lines+markers",
      line: { color: COLOURS[curve.run % COLOURS.length], dash: DASHES[Math.floor(curve.run / COLOURS.length) % 3], width: 1.5 },
      marker: { size: 4 },
      hovertemplate: `%{y:.6~g} at ${plain(data.label)} %{customdata:,}<extra>${several ? "%{fullData.name}" : ""}</extra>`,
    };
  }

  function marks() {
    const shown = data.marks.filter((mark) => !hidden.has(mark.run));
    return {
      x: shown.flatMap((mark) => Array(3).fill(place(mark.step, mark.run))),
      y: shown.flatMap(() => [0, 1, null]),
      text: shown.flatMap((mark) => Array(3).fill(wrapped(mark.label))),
      yaxis: "y2",
      mode: "lines",
      line: { color: css("--bad"), dash: "dot", width: 1 },
      hoverinfo: "text",
    };
  }

  function draw(index) {
    const plot = data.plots[index], figure = figures[index], log = figure.querySelector("input").checked;
    const traces = plot.curves.filter((curve) => !hidden.has(curve.run)).map(line);
    if (plot.reference && traces.length) {
      const [x, y] = [traces[0].x, plot.reference[0]];
      const style = { color: css("--good"), dash: "dash", width: 1.4 };
      traces.push({ x: [x[0], x.at(-1)], y: [y, y], mode: "lines", line: style, hoverinfo: "skip" });
    }
    const ruled = { gridcolor: css("--line"), zeroline: false, exponentformat: "e" };
    const title = { text: plain({ steps: data.label, tokens: "tokens", seconds: timeLabel }[axis]), standoff: 4 };
    const layout = {
      height: 230,
      margin: { l: 52, r: 12, t: 6, b: 38 },
      font: { color: css("--soft"), size: 11, family: "system-ui, sans-serif" },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "x",
      hoverlabel: { namelength: -1 },
      xaxis: { ...ruled, title, exponentformat: "B", autorange: !range, range: range && [...range] },
      // The y axis follows what is in view.
      yaxis: { ...ruled, type: log ? "log" : "linear", fixedrange: true, rangemode: plot.fromZero ? "tozero" : "normal" },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
    const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" };
    return Plotly.react(figure.querySelector(".chart"), data.marks.length ? [...traces, marks()] : traces, layout, config);
  }

  const drawAll = () => Promise.all(figures.map((_, index) => draw(index)));
  const zoom = (to) => { range = to; drawAll(); };
  block.querySelector("select")?.addEventListener("change", (event) => { axis = event.target.value; zoom(null); });
  block.querySelector("button").addEventListener("click", () => zoom(null));
  for (const box of block.querySelectorAll("[data-run]")) {
    const run = Number(box.dataset.run);
    box.style.accentColor = COLOURS[run % COLOURS.length];
    box.addEventListener("change", () => { box.checked ? hidden.delete(run) : hidden.add(run); drawAll(); });
  }
  return drawAll().then((charts) => charts.forEach((chart, index) => {
    figures[index].querySelector("input").addEventListener("change", () => draw(index));
    chart.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) zoom(null);
      else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) zoom([...chart.layout.xaxis.range]);
    });
  }));
}

Promise.all([...document.querySelectorAll(".plots[data-charts]")].map(setUp)).then(() => {
  document.body.dataset.drawnMs = Math.round(performance.now());
});
