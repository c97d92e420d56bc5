// The threshold slider. Each list of counts has one entry for each threshold: the predictions at or above it.
const slider = document.getElementById("slider");
if (slider) {
  const { all, classes, units } = JSON.parse(slider.dataset.counts);
  const input = slider.querySelector("input");
  const svg = slider.querySelector("svg");
  const ratio = (part, whole) => (whole ? (100 * part) / whole : null);
  const percent = (value) => (value === null ? "–" : value.toFixed(1) + "%");
  const measures = [
    ["pool", "Pool kept", (own, t) => ratio(own.pool[t], own.pool[0])],
    ["judged", "Held-out coverage", (own, t) => ratio(own.judged[t], own.judged[0])],
    ["judged", "Held-out precision", (own, t) => ratio(own.correct[t], own.judged[t])],
  ];
  const [kept, coverage, precision] = measures.map(([, , measure]) => measure);
  const shown = measures.filter(([needs]) => all[needs]);

  const addRow = (part, tag, texts) => {
    const row = part.insertRow();
    for (const text of texts) row.appendChild(document.createElement(tag)).textContent = text;
  };
  const draw = (tag, attributes, text = "") => {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
    return shape;
  };

  // Precision against coverage where there is a validation set; otherwise what each threshold keeps.
  const points = [...Array(100).keys()].map((t) => (all.judged ? [coverage(all, t), precision(all, t)] : [t, kept(all, t)]));
  const known = points.filter(([, y]) => y !== null);
  const floor = Math.min(96, 4 * Math.floor(Math.min(...known.map(([, y]) => y)) / 4));
  const place = ([x, y]) => [52 + 3.7 * x, 255 - (245 * (y - floor)) / (100 - floor)];
  for (let n = 0; n <= 4; n++) {
    const value = floor + ((100 - floor) * n) / 4;
    const [x, y] = place([25 * n, value]);
    draw("line", { x1: 52, x2: 422, y1: y, y2: y, stroke: "#e2e6ec" });
    draw("text", { x: 46, y: y + 4, "text-anchor": "end" }, value);
    draw("text", { x, y: 272, "text-anchor": "middle" }, 25 * n);
  }
  draw("text", { x: 237, y: 292, "text-anchor": "middle" }, all.judged ? "Coverage (%)" : "Threshold (%)");
  draw("text", { transform: "translate(14 132) rotate(-90)", "text-anchor": "middle" }, all.judged ? "Precision (%)" : "Kept (%)");
  draw("polyline", { points: known.map(place).join(" "), fill: "none", stroke: "#2563c9", "stroke-width": 2 });
  const dot = draw("circle", { r: 6, fill: "#d97706" });
  addRow(slider.querySelector("thead"), "th", ["Class", ...shown.map(([, heading]) => heading)]);

  const show = () => {
    const t = input.valueAsNumber;
    const body = slider.querySelector("tbody");
    slider.querySelector("output").textContent = (t / 100).toFixed(2);
    slider.querySelector(".verdict").textContent = [
      all.pool && `This keeps ${percent(kept(all, t))} of the pool's ${units}.`,
      all.judged && `On the validation set it keeps ${percent(coverage(all, t))}, of which ${percent(precision(all, t))} are right.`,
    ].filter(Boolean).join(" ");
    const [x, y] = place(points[t]);
    dot.setAttribute("transform", points[t][1] === null ? "scale(0)" : `translate(${x} ${y})`);
    body.replaceChildren();
    for (const own of classes) addRow(body, "td", [own.name, ...shown.map(([, , measure]) => percent(measure(own, t)))]);
  };
  input.addEventListener("input", show);
  show();
}
