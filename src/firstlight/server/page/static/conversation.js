// The turns so far, and the one request in progress.

import { post } from "./api.js";
import { preview, release } from "./attachments.js";
import { Composer } from "./composer.js";
import { byId, html, setText, withCode } from "./dom.js";
import { Reply } from "./reply.js";
import { TASKS } from "./tasks.js";

const WITHOUT_TASK = {
  greeting: "This server takes only token ids",
  explanation: "It was started with `--skip-tokenizer-init`, so there is no text to try here.",
  examples: [],
};
const NEAR_END_PX = 48;

const thread = byId("thread");

export class Conversation {
  #composer = new Composer({
    onSend: () => this.#send(),
    onStop: () => this.#running?.abort(),
    onChange: () => this.#offerRequest(),
  });
  #onRequest;
  #model = null; // the last that was served
  #isServed = false;
  #turns = []; // those that were answered
  #lastText = "";
  #running = null;
  #followsEnd = true;

  /** `onRequest` is told what the page would send for the text in hand, and to which model. */
  constructor(onRequest) {
    this.#onRequest = onRequest;
    byId("clear").addEventListener("click", () => this.#clear());
    this.#followEnd();
  }

  get hasTurns() {
    return thread.hasChildNodes();
  }

  get #task() {
    return TASKS[this.#model.task];
  }

  /** `null` while no model can be used. */
  serve(model) {
    this.#isServed = model !== null;
    if (model && JSON.stringify(model) !== JSON.stringify(this.#model)) {
      if (model.task !== this.#model?.task) this.#turns = [];
      this.#model = model;
      this.#composer.setUp(model, this.#task);
      this.#welcome(this.#task ?? WITHOUT_TASK);
      this.#offerRequest();
    }
    this.#showState();
  }

  focus() {
    this.#composer.focus();
  }

  #welcome({ greeting, explanation, examples }) {
    setText(byId("greeting"), greeting);
    byId("explanation").replaceChildren(...withCode(explanation));
    const buttons = examples.map((example) => {
      const button = html("button", { type: "button" }, example);
      button.addEventListener("click", () => {
        this.#composer.write(example);
        this.#composer.focus();
        this.#send();
      });
      return button;
    });
    byId("examples").replaceChildren(...buttons);
  }

  #request(turns) {
    const { name, ...settings } = this.#composer.settings;
    const request = this.#task.request(turns, { ...settings, context: this.#model.context });
    return { ...request, body: { model: name, ...request.body } };
  }

  #offerRequest() {
    if (!this.#task) return this.#onRequest(null, this.#model);
    const text = this.#composer.text || this.#lastText || (this.#task.examples[0] ?? "");
    return this.#onRequest(this.#request([{ text, attachments: [] }]), this.#model);
  }

  async #send() {
    if (this.#running || !this.#isServed) return;
    this.#running = new AbortController();
    try {
      const draft = await this.#composer.take();
      if (draft) await this.#answer(draft, this.#running.signal);
    } finally {
      this.#running = null;
      this.#showState();
    }
  }

  async #answer(draft, signal) {
    const [task, turns] = [this.#task, this.#turns];
    const reply = new Reply(task);
    const words = draft.text ? html("p", { dir: "auto" }, draft.text) : null;
    thread.append(html("article", { class: "asked", "aria-label": "You" }, draft.attachments.map(preview), words));
    thread.append(reply.node);
    [this.#lastText, this.#followsEnd] = [draft.text, true];
    this.#showState();
    this.#offerRequest();

    const request = this.#request([...turns, draft]);
    if (task.streams) request.body.stream = true;
    if (task.samples) request.body.stream_options = { include_usage: true };
    let problem = null;
    try {
      await task.read(await post(request, signal), reply, request.body, this.#model);
    } catch (error) {
      if (signal.aborted) reply.finishReason = "abort";
      else if (error instanceof TypeError) problem = `the connection failed\nnote: ${error.message}`;
      else problem = error.message;
    }
    setText(byId("spoken"), reply.finish(problem));
    // A question with no answer stays out of the history: many templates refuse two of the user's in a row.
    if (reply.text) turns.push({ ...draft, answer: reply.text });
    else if (problem) await this.#composer.giveBack(draft);
  }

  #clear() {
    this.#running?.abort();
    this.#turns = [];
    release(thread);
    thread.replaceChildren();
    this.#showState();
    this.#composer.focus();
  }

  #showState() {
    byId("welcome").hidden = this.hasTurns;
    byId("clear").hidden = !this.hasTurns;
    this.#composer.showState({ isServed: this.#isServed, isRunning: this.#running !== null });
  }

  /** The view follows a growing reply, until the reader scrolls up. */
  #followEnd() {
    const scroller = byId("scroller");
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = scroller;
      const left = scrollHeight - scrollTop - clientHeight;
      if (scrollTop < lastTop) this.#followsEnd = left <= 1; // a thread that shrinks scrolls too
      else if (left < NEAR_END_PX) this.#followsEnd = true;
      lastTop = scrollTop;
    });
    thread.addEventListener("click", ({ target }) => {
      if (target.matches("summary") && !this.#running) this.#followsEnd = false; // what unfolds is read from its top
    });
    const observer = new ResizeObserver(() => {
      if (this.#followsEnd && this.hasTurns) scroller.scrollTop = scroller.scrollHeight;
    });
    observer.observe(thread);
    observer.observe(scroller);
  }
}
