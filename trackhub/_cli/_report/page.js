// Plotly reads some HTML in titles, legends and hover labels. So it gets numbers alone, and the page shows each
// name itself, as a text node.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const isGrouped = data.groups.length > 0;
// What the legend lists, and what has a colour.
const entries = isGrouped ? data.groups : data.runs;
const PALETTE = [
  "#2563eb", "#ea580c", "#16a34a", "#dc2626", "#9333ea", "#0891b2",
  "#db2777", "#ca8a04", "#78350f", "#64748b", "#84cc16", "#1e1b6b",
];
const colourOf = (entry) => PALETTE[entry] ?? `hsl(${Math.round(entry * 137.5) % 360}, 65%, ${35 + (entry % 3) * 10}%)`;
const entryOf = (run) => (isGrouped ? data.runs[run].group : run);
const find = (selector) => document.querySelector(selector);
const figure = (number) => (Number.isInteger(number) ? number.toLocaleString("en") : Number(number.toPrecision(5)));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(entry) {
  const made = element("span", { className: "swatch" });
  made.style.background = colourOf(entry);
  return made;
}

// Tables

function fillTable(table, columns, count, entryOfRow) {
  const rows = Array.from({ length: count }, (_, row) => {
    const cells = columns.map(({ style, texts }) => element("td", { className: style, title: texts[row] }, texts[row]));
    return element("tr", {}, element("td", {}, swatch(entryOfRow(row))), ...cells);
  });
  const body = element("tbody", {}, ...rows);
  const headings = columns.map((column) => {
    const heading = element("th", { className: column.style }, element("button", {}, column.title));
    heading.onclick = () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const each of headings) each.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      body.append(...[...rows.keys()].sort(comparing(column, sign)).map((row) => rows[row]));
    };
    return heading;
  });
  table.append(element("thead", {}, element("tr", {}, element("th", {}), ...headings)), body);
}

// Rows without a number come last either way.
function comparing({ numbers, texts }, sign) {
  return (a, b) =>
    (numbers[a] == null) - (numbers[b] == null) ||
    sign * (numbers[a] - numbers[b] || texts[a].localeCompare(texts[b], "en", { numeric: true }));
}

// Charts

function unpacked(columns) {
  return Object.fromEntries(Object.entries(columns).map(([name, text]) => [name, doubles(atob(text))]));
}

function doubles(binary) {
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return Array.from(new Float64Array(bytes.buffer));
}

function curve(x, y, entry, width, opacity, describe) {
  // A point between two gaps has no line to show it.
  const isAlone = y.map((_, at) => !Number.isFinite(y[at - 1]) && !Number.isFinite(y[at + 1]));
  const hasDots = isAlone.some((alone, at) => alone && Number.isFinite(y[at]));
  const color = colourOf(entry);
  const marker = { color, size: isAlone.map((alone) => (alone ? 7 : 0)), line: { width: 0 } };
  const style = hasDots ? { mode: "lines+markers", marker } : { mode: "lines" };
  return { entry, describe, trace: { x, y, opacity, line: { color, width }, hoverinfo: "none", ...style } };
}

// An outline for each stretch that has a spread, since a fill would bridge the gaps.
function area({ x, mean, std }, entry, isLog) {
  const outline = { x: [], y: [] };
  const lowest = mean.reduce((least, value) => (value > 0 ? Math.min(least, value) : least), Infinity);
  let stretch = [];
  for (let at = 0; at <= x.length; at++) {
    if (Number.isFinite(std[at])) {
      stretch.push(at);
    } else if (stretch.length) {
      const back = [...stretch].reverse();
      // A log scale has no place for an edge at or below zero.
      const lower = back.map((each) => mean[each] - std[each]).map((y) => (isLog && y <= 0 ? lowest / 2 : y));
      outline.x.push(...[...stretch, ...back].map((each) => x[each]), null);
      outline.y.push(...stretch.map((each) => mean[each] + std[each]), ...lower, null);
      stretch = [];
    }
  }
  const style = { mode: "none", fill: "toself", fillcolor: colourOf(entry), opacity: 0.16, hoverinfo: "skip" };
  return { entry, trace: { ...outline, ...style } };
}

function shapesOf(chart, isLog) {
  const bands = Object.entries(chart.bands).map(([group, packed]) => [Number(group), unpacked(packed)]);
  const means = bands.map(([group, { x, mean, std, runs }]) =>
    curve(x, mean, group, 2, 1, (at) => {
      const spread = runs[at] > 1 ? ` ± ${figure(std[at])} over ${runs[at]} runs` : " in 1 run";
      return `${data.groups[group].name}\n${figure(mean[at])}${spread}`;
    }),
  );
  // Many lines are easier to tell apart if they are thin.
  const width = isGrouped || data.runs.length > PALETTE.length ? 1 : 1.5;
  const lines = Object.entries(!isGrouped || find("#each input").checked ? chart.lines : {}).map(([run, packed]) => {
    const { x, y } = unpacked(packed);
    const describe = (at) => `${data.runs[run].name}\n${figure(y[at])}`;
    return curve(x, y, entryOf(Number(run)), width, isGrouped ? 0.45 : 1, describe);
  });
  if (chart.singlePoints) {
    // Such as final scores. A line would join the points of runs that ended at different steps.
    for (const [at, { trace }] of means.entries()) {
      const { color } = trace.line;
      Object.assign(trace, { mode: "markers", marker: { color, size: 8 }, error_y: { array: bands[at][1].std, color } });
    }
  }
  const areas = chart.singlePoints ? [] : bands.map(([group, band]) => area(band, group, isLog));
  // The first in the legend, which is the best under --sort, lies on top.
  const shapes = [...means, ...lines, ...areas].reverse();
  return shapes.filter(({ entry }) => switches[entry].checked);
}

class Panel {
  constructor(chart) {
    this.chart = chart;
    this.plot = element("div", { className: "plot" });
    this.log = element("input", { type: "checkbox", onchange: () => this.draw() });
    const header = element("header", {}, element("h3", {}, chart.name), element("label", {}, this.log, "log scale"));
    const caption = element("figcaption", {}, `${chart.axis}\n${chart.remark}`);
    find("#charts").append(element("figure", { className: "card" }, header, this.plot, caption));
    // Only the charts in view are drawn, so that a page of many opens at once.
    this.isStale = true;
    new IntersectionObserver((changes) => {
      this.isInView = changes.at(-1).isIntersecting;
      if (this.isInView && this.isStale) this.draw();
    }, { rootMargin: "400px" }).observe(this.plot);
  }

  invalidate() {
    this.isStale = true;
    if (this.isInView) this.draw();
  }

  draw() {
    const isFirst = !this.shapes;
    const type = this.log.checked ? "log" : "linear";
    const axis = { gridcolor: "#eef0f3", zeroline: false, automargin: true, ticklabelstandoff: 4 };
    const layout = {
      margin: { l: 44, r: 8, t: 24, b: 24 },
      font: { family: "system-ui, sans-serif", size: 11, color: "#5d6877" },
      showlegend: false,
      hovermode: "closest",
      // The zoom lasts for as long as these stay the same.
      xaxis: { ...axis, type: "linear", exponentformat: "B", uirevision: "x" },
      yaxis: { ...axis, type, tickformat: ",.6~g", uirevision: type },
    };
    const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]] };
    this.shapes = shapesOf(this.chart, this.log.checked);
    this.isStale = false;
    Plotly.react(this.plot, this.shapes.map(({ trace }) => trace), layout, config);
    if (isFirst) {
      this.plot.on("plotly_hover", ({ points, event }) => this.explain(points[0], event));
      this.plot.on("plotly_unhover", () => (find("#tooltip").hidden = true));
    }
  }

  explain({ curveNumber, pointNumber, x }, { clientX, clientY }) {
    const tooltip = find("#tooltip");
    tooltip.textContent = `${this.shapes[curveNumber].describe(pointNumber)}\n${this.chart.axis} ${figure(x)}`;
    tooltip.hidden = false;
    tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 24)}px`;
    tooltip.style.top = `${clientY - tooltip.offsetHeight - 10}px`;
  }
}

// The page

document.title = find("h1").textContent = data.title;
find("#subtitle").textContent = data.subtitle;
find("#remarks").append(...data.remarks.map((remark) => element("li", {}, remark)));
find("#remarks").hidden = !data.remarks.length;

const varied = data.averagedOver.length ? `, which differ in ${data.averagedOver.join(", ")}` : "";
find("#groups p").textContent = `Mean ± standard deviation over each group's runs${varied}.`;
find("#groups").hidden = find("#each").hidden = !isGrouped;
fillTable(find("#groups table"), data.groupTable, data.groups.length, (row) => row);
fillTable(find("#runs table"), data.runTable, data.runs.length, entryOf);
for (const [name, value] of data.sharedParams) find("#shared dl").append(element("dt", {}, name), element("dd", {}, value));
find("#shared").hidden = !data.sharedParams.length;
find("#shared").open = data.sharedParams.length <= 12;

const isThinned = data.charts.some((chart) => chart.thinned);
find("#curves").hidden = !data.charts.length;
find("#curves p").textContent = [
  isGrouped && "A line is a group's mean, and its band one standard deviation to each side.",
  isThinned && "A long run is drawn as the lowest and highest point of each stretch.",
  "Drag to zoom, and double-click to zoom out.",
].filter(Boolean).join(" ");

const redraw = () => panels.forEach((panel) => panel.invalidate());
const switches = entries.map(({ name }, entry) => {
  const box = element("input", { type: "checkbox", checked: true, onchange: redraw });
  find("#legend").append(element("label", {}, box, swatch(entry), name));
  return box;
});
const panels = data.charts.map((chart) => new Panel(chart));
for (const [id, checked] of [["#all", true], ["#none", false]]) {
  find(id).onclick = () => {
    for (const box of switches) box.checked = checked;
    redraw();
  };
}
find("#each input").onchange = redraw;
addEventListener("beforeprint", () => panels.forEach((panel) => panel.isStale && panel.draw()));
