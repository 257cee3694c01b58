// One reply, from the wait for its first token to its figures.

import { copyButton, html, setText } from "./dom.js";
import { count, duration, number } from "./format.js";
import { Markdown } from "./markdown.js";
import { diagnosisRows } from "./stage.js";

const DRAW_EVERY_MS = 50;
const REST_PER_DRAW = 9; // drawing gets a tenth of a core, which the engine may be sharing
const MOST_RANKED = 50;
const ENDINGS = {
  abort: "Stopped",
  length: "Cut off at the limit of tokens",
  repetition: "Cut off for repeating itself",
};

export class Reply {
  node = html("article", { class: "reply", "aria-label": "Reply", "aria-busy": "true" });
  text = "";
  numTokens = 0;
  finishReason = null;

  #answer = new Markdown();
  #isPlain;
  #reasoning = "";
  #thoughts = null;
  #sentAt = performance.now();
  #firstAt = null;
  #answerAt = null;
  #timer = null;
  #restMs = 0;

  constructor({ isPlain }) {
    this.#isPlain = isPlain;
    this.node.append(this.#answer.node);
  }

  think(text) {
    if (!text) return;
    this.#firstAt ??= performance.now();
    this.#reasoning += text;
    if (!this.#thoughts) {
      const [summary, markdown] = [html("summary", {}, "Thinking"), new Markdown()];
      const details = html("details", { class: "thoughts" }, summary, markdown.node);
      details.addEventListener("toggle", () => this.#draw());
      this.#thoughts = { details, summary, markdown };
      this.node.prepend(details);
    }
    this.#drawSoon();
  }

  write(text) {
    if (!text) return;
    this.#firstAt ??= performance.now();
    this.#answerAt ??= performance.now();
    this.text += text;
    this.#drawSoon();
  }

  /** Each row is a text and its score. */
  rank(rows, caption) {
    const best = rows.toSorted((a, b) => b[1] - a[1]).slice(0, MOST_RANKED);
    const [min, max] = [Math.min(0, best.at(-1)[1]), Math.max(1, best[0][1])];
    const items = best.map(([text, value]) => {
      const bar = html("progress", { value: (value - min) / (max - min), "aria-hidden": "true" });
      return html("li", {}, html("span", { dir: "auto" }, text), html("b", {}, value.toFixed(3)), bar);
    });
    const shown = best.length < rows.length ? `, the best ${best.length} of ${number(rows.length)}` : "";
    const title = html("figcaption", {}, caption, shown);
    this.node.append(html("figure", { class: "ranking" }, title, html("ol", {}, items)));
  }

  /** Returns what to tell someone who cannot see it. */
  finish(problem) {
    const endedAt = performance.now();
    this.#answerAt ??= endedAt;
    this.#draw();
    this.node.removeAttribute("aria-busy");
    if (problem) this.node.append(html("dl", { class: "diagnosis" }, diagnosisRows(problem)));
    const spoken = this.node.innerText;
    const figures = problem ? [] : [ENDINGS[this.finishReason], ...this.#figures(endedAt)].filter(Boolean);
    const copy = this.text ? copyButton("Copy the reply", () => this.text) : null;
    this.node.append(html("footer", {}, figures.map((figure) => html("span", {}, figure)), copy));
    return spoken;
  }

  /** As the browser saw them, so with the network's share. */
  #figures(endedAt) {
    if (!this.numTokens || this.#firstAt === null) return [duration((endedAt - this.#sentAt) / 1000)];
    const seconds = (endedAt - this.#firstAt) / 1000;
    const isTimed = seconds >= 0.2; // tokens come in bursts of up to 50 ms
    return [
      count(this.numTokens, "token"),
      isTimed && `${number((this.numTokens - 1) / seconds)} tok/s`,
      `first in ${duration((this.#firstAt - this.#sentAt) / 1000)}`,
    ];
  }

  #drawSoon() {
    this.#timer ??= setTimeout(() => this.#draw(), this.#restMs);
  }

  #draw() {
    const began = performance.now();
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.#isPlain && this.text) this.#answer.showPlain(this.text);
    else this.#answer.show(this.text);
    if (this.#thoughts) {
      const { details, summary, markdown } = this.#thoughts;
      if (details.open) markdown.show(this.#reasoning);
      if (this.#answerAt) setText(summary, `Thought for ${duration((this.#answerAt - this.#firstAt) / 1000)}`);
    }
    this.#restMs = Math.max(DRAW_EVERY_MS, REST_PER_DRAW * (performance.now() - began));
  }
}
