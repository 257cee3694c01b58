// Follows the server's state, and hands it to the parts of the page.

import { fetchState, useKey } from "./api.js";
import { Charts } from "./charts.js";
import { Conversation } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { showFacts } from "./facts.js";
import { Snippet } from "./snippets.js";
import { Stage } from "./stage.js";

const MISSES_TO_GONE = 2;
const PAUSE_MS = 500;
const ENDINGS = ["failed", "stopping"];

const stage = new Stage(tryKey);
const charts = new Charts();
const snippet = new Snippet();
const conversation = new Conversation((request, model) => snippet.show(request, model));

let state = { phase: "" };
let numKeys = 0; // that have been tried

function show(next) {
  state = next;
  const isOpen = state.phase === "ready" && !state.locked;
  const isShown = isOpen || conversation.hasTurns; // a conversation outlasts its server
  const appears = isShown && byId("workspace").hidden;
  byId("workspace").hidden = !isShown;
  stage.show(state);
  conversation.serve(isOpen ? state.model : null);
  if (state.name) setText(byId("name"), state.name);
  if (isOpen) {
    charts.add(state);
    showFacts(state);
  } else {
    charts.forget();
  }
  if (appears) conversation.focus();
}

async function follow() {
  for (let numMisses = 0; ; ) {
    const keysBefore = numKeys;
    const next = await fetchState(state.phase).catch(() => null);
    if (keysBefore !== numKeys) continue; // it was asked with another key
    numMisses = next ? 0 : numMisses + 1;
    if (next) show(next);
    else if (numMisses >= MISSES_TO_GONE && state.phase !== "failed") show({ phase: "gone" });
    if (!next || ENDINGS.includes(next.phase)) await new Promise((resume) => setTimeout(resume, PAUSE_MS));
  }
}

/** Whether the server took it. */
async function tryKey(key) {
  numKeys += 1;
  useKey(key);
  const next = await fetchState("").catch(() => null);
  if (next) show(next);
  else useKey(""); // it may be one that no header can hold
  return Boolean(next) && !next.locked;
}

byId("toggle-server").addEventListener("click", ({ currentTarget: button }) => {
  button.setAttribute("aria-pressed", document.body.classList.toggle("shows-server"));
});

follow();
