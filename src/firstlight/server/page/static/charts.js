// Four small charts, with a bar for each second. The server sends running totals, and these are their differences.

import { byId, html, setChildren, setText, svg, withCode } from "./dom.js";
import { duration, number, percent } from "./format.js";

const NUM_BARS = 60;
const LEAST_INTERVAL_S = 0.5;
const [PITCH, HEIGHT] = [10, 100]; // in the drawing's own units
const NONE = "–";

const rate = (value) => `${number(value)} tok/s`;
const perToken = (seconds) => `${duration(seconds)} / token`;
const known = (value, format) => (value === null ? NONE : format(value));
const ratio = (part, whole) => (whole ? part / whole : null);

// `bars` names the figure that is drawn, and `above` one that is stacked on it.
const QUEUE = {
  title: "Queue",
  bars: "running",
  above: "waiting",
  format: number,
  words: (now) => [`${now.running} running`, `${now.waiting} waiting`],
};
const CACHE = {
  title: "Cache",
  bars: "held",
  format: percent,
  words: (now) => [`${percent(now.held)} held`, `prefix hits ${known(now.hits, percent)}`],
};
const GENERATING = [
  {
    title: "Throughput",
    bars: "output",
    format: rate,
    words: (now) => [rate(now.output), `prompts ${rate(now.prompt)}`],
  },
  {
    title: "Latency",
    bars: "gap",
    format: duration,
    words: (now) => [known(now.gap, perToken), `first token ${known(now.first, duration)}`],
  },
  QUEUE,
  CACHE,
];
const POOLING = [
  { title: "Throughput", bars: "prompt", format: rate, words: (now) => [rate(now.prompt), "of input"] },
  { title: "Latency", bars: "first", format: duration, words: (now) => [known(now.first, duration), "for an input"] },
  QUEUE,
  CACHE,
];

export class Charts {
  #charts = [];
  #kinds = null;
  #before = null; // the figures at the end of the last sample
  #samples = [];
  #latest = {}; // of each figure, the last value that was measured

  add({ figures, elapsed_s: elapsedS, model }) {
    if (!figures) {
      this.#kinds = null;
      setChildren(byId("charts"), [html("p", {}, withCode("The server was started with `--disable-log-stats`."))]);
      return;
    }
    const now = { ...figures, elapsedS };
    const kinds = ["embed", "rerank", "classify"].includes(model.task) ? POOLING : GENERATING;
    if (kinds !== this.#kinds) this.#reset(kinds, now);
    else if (elapsedS - this.#before.elapsedS < LEAST_INTERVAL_S) return;

    const sample = measure(this.#before, now);
    this.#before = now;
    this.#samples = [...this.#samples.slice(1 - NUM_BARS), sample];
    for (const [name, value] of Object.entries(sample)) this.#latest[name] = value ?? this.#latest[name] ?? null;
    for (const chart of this.#charts) chart.draw(this.#samples, this.#latest);
  }

  /** The next figures may be another server's. */
  forget() {
    this.#kinds = null;
  }

  #reset(kinds, now) {
    [this.#kinds, this.#before, this.#samples, this.#latest] = [kinds, now, [], {}];
    this.#charts = kinds.map((kind) => new Chart(kind));
    byId("charts").replaceChildren(...this.#charts.map((chart) => chart.node));
  }
}

/** A latency is `null` where no token came. */
function measure(before, now) {
  const grew = (name) => now[name] - before[name];
  return {
    output: ratio(grew("output_tokens"), grew("elapsedS")) ?? 0,
    prompt: ratio(grew("prompt_tokens"), grew("elapsedS")) ?? 0,
    gap: ratio(grew("later_token_s"), grew("num_later_tokens")),
    first: ratio(grew("first_token_s"), grew("num_first_tokens")),
    running: now.running,
    waiting: now.waiting,
    held: now.kv_usage,
    hits: ratio(now.cached_tokens, now.prompt_tokens),
  };
}

class Chart {
  #kind;
  #lines = [html("strong", {}), html("small", {})];
  #peak = html("small", { class: "peak" });
  #paths = [svg("path", { class: "bars" }), svg("path", { class: "bars above" })];

  constructor(kind) {
    this.#kind = kind;
    const frame = { viewBox: `0 0 ${NUM_BARS * PITCH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
    const caption = html("figcaption", {}, html("span", {}, kind.title), this.#lines);
    const drawing = html("div", {}, this.#peak, svg("svg", frame, this.#paths));
    this.node = html("figure", { class: "chart" }, caption, drawing);
  }

  draw(samples, latest) {
    const { bars, above, format, words } = this.#kind;
    const stacks = samples.map((sample) => [0, sample[bars] ?? 0, (sample[bars] ?? 0) + (sample[above] ?? 0)]);
    const peak = Math.max(...stacks.map((levels) => levels[2]));
    const y = (value) => (HEIGHT * (1 - value / peak)).toFixed(1);
    this.#paths.forEach((path, layer) => {
      const strokes = stacks.map((levels, index) => {
        const x = (NUM_BARS - stacks.length + index + 0.5) * PITCH;
        return levels[layer + 1] > levels[layer] ? `M${x} ${y(levels[layer])}V${y(levels[layer + 1])}` : "";
      });
      path.setAttribute("d", strokes.join(""));
    });
    setText(this.#peak, peak ? `peak ${format(peak)}` : "");
    words(latest).forEach((text, index) => setText(this.#lines[index], text));
  }
}
