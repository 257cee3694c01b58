// The box in which a message is written, with its settings and buttons.

import { Attachments } from "./attachments.js";
import { byId, html, setChildren, setText } from "./dom.js";

const form = byId("composer");
const box = byId("draft");
const hasKeyboard = matchMedia("(hover: hover)");

export class Composer {
  #attachments = new Attachments();
  #task = null;

  constructor({ onSend, onStop, onChange }) {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      onSend();
    });
    form.addEventListener("input", () => {
      this.#fit();
      onChange();
    });
    form.addEventListener("invalid", () => showSettings(true), { capture: true });
    box.addEventListener("keydown", (event) => {
      const sendsAlone = !this.#task.takesLines && hasKeyboard.matches && !event.shiftKey;
      if (event.key !== "Enter" || event.isComposing || !(sendsAlone || event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      form.requestSubmit();
    });
    addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && onStop());
    byId("stop").addEventListener("click", onStop);
    byId("toggle-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
  }

  setUp(model, task) {
    this.#task = task;
    form.hidden = !task;
    if (!task) return;
    this.#attachments.allow(model, { onlyOne: task.needsFile });
    box.placeholder = task.placeholder;
    setText(byId("keys"), task.takesLines ? "Ctrl+Enter sends" : "Enter sends");
    setChildren(byId("model"), model.names.map((name) => html("option", { value: name }, name)));
    byId("model").hidden = model.names.length === 1;
    byId("system-field").hidden = model.task !== "chat";
    byId("toggle-settings").hidden = !task.samples;
    if (!task.samples) showSettings(false);
  }

  get text() {
    return box.value.trim() ? box.value : "";
  }

  get settings() {
    const numbers = [form.elements.temperature, form.elements.max_tokens].filter((field) => field.value);
    const sampling = Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber]));
    return { name: byId("model").value, system: form.elements.system.value.trim(), sampling };
  }

  /** Empties the box and returns what was in it, or `null` if that cannot be sent. */
  async take() {
    const attachments = await this.#attachments.all();
    const lacksFile = this.#task.needsFile && !attachments.length;
    setText(byId("draft-problem"), lacksFile ? "Attach a recording first." : "");
    if (lacksFile || !(this.text || attachments.length)) return null;
    const draft = { text: this.text, attachments };
    this.#fill({ text: "", attachments: [] });
    return draft;
  }

  /** Unless another has been begun. */
  async giveBack(draft) {
    if (!(await this.#attachments.all()).length && !this.text) this.#fill(draft);
  }

  write(text) {
    box.value = text;
    this.#fit();
  }

  showState({ isServed, isRunning }) {
    const losesFocus = document.activeElement === byId(isRunning ? "send" : "stop");
    byId("send").disabled = !isServed;
    byId("send").hidden = isRunning;
    byId("stop").hidden = !isRunning;
    if (losesFocus) this.focus();
  }

  /** Not on a phone, where the keyboard would cover the page. */
  focus() {
    if (hasKeyboard.matches) box.focus();
  }

  #fill({ text, attachments }) {
    this.write(text);
    this.#attachments.set(attachments);
  }

  #fit() {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  }
}

function showSettings(isShown) {
  byId("settings").hidden = !isShown;
  byId("toggle-settings").setAttribute("aria-expanded", isShown);
}
