// The page's request as a curl command or a Python program. The key is read from a variable, and never shown.

import { BASE_URL } from "./api.js";
import { byId, copyButton, setText } from "./dom.js";

const KEY_VARIABLE = "VLLM_API_KEY";
// For the routes that the openai package knows: its method, and the part of the reply to print.
const OPENAI = {
  "v1/chat/completions": ["chat.completions", "choices[0].message.content"],
  "v1/completions": ["completions", "choices[0].text"],
  "v1/embeddings": ["embeddings", "data[0].embedding"],
  "v1/audio/transcriptions": ["audio.transcriptions", "text"],
};

export class Snippet {
  #request = null;
  #needsKey = false;

  constructor() {
    byId("languages").addEventListener("change", () => this.#draw());
    byId("languages").after(copyButton("Copy the snippet", () => byId("snippet").textContent));
  }

  show(request, model) {
    [this.#request, this.#needsKey] = [request, model.needs_key];
    byId("call").hidden = !request;
    if (request) this.#draw();
  }

  #draw() {
    const write = byId("languages").querySelector(":checked").value === "curl" ? curl : python;
    setText(byId("snippet"), write(this.#request, this.#needsKey));
  }
}

const forShell = (text) => (/^[\w./:=@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** JSON. Of strings, numbers, lists and objects, that is Python too. */
function literal(value, indent, step) {
  if (typeof value !== "object") return JSON.stringify(value);
  const isList = Array.isArray(value);
  if (isList && value.length <= 1) return `[${value.map((item) => literal(item, indent, step))}]`;
  const items = Object.entries(value).map(
    ([name, item]) => (isList ? "" : `${JSON.stringify(name)}: `) + literal(item, indent + step, step),
  );
  const [open, close] = isList ? "[]" : "{}";
  return `${open}\n${items.map((item) => indent + step + item).join(",\n")}\n${indent}${close}`;
}

function curl({ path, body, file }, needsKey) {
  const lines = [`curl ${forShell(BASE_URL + path)}`];
  if (needsKey) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  if (file) {
    // `-F` would read a file for a value that starts with @ or <.
    const fields = Object.entries(body).map(([name, value]) => `--form-string ${forShell(`${name}=${value}`)}`);
    lines.push(`-F file=@${file.name}`, ...fields);
  } else {
    lines.push("-H 'Content-Type: application/json'", `-d ${forShell(literal(body, "", "  "))}`);
  }
  return lines.join(" \\\n  ");
}

function python(request, needsKey) {
  const key = needsKey && `os.environ["${KEY_VARIABLE}"]`;
  return (request.path in OPENAI ? withOpenAi : withUrllib)(request, key).filter((line) => line !== false).join("\n");
}

function withOpenAi({ path, body, file }, key) {
  const [method, result] = OPENAI[path];
  return [
    key && "import os",
    "from openai import OpenAI",
    "",
    "client = OpenAI(",
    `    base_url=${JSON.stringify(`${BASE_URL}v1`)},`,
    `    api_key=${key || '"none"'},`,
    ")",
    `reply = client.${method}.create(`,
    Boolean(file) && `    file=open(${JSON.stringify(file.name)}, "rb"),`,
    ...Object.entries(body).map(([name, value]) => `    ${name}=${literal(value, "    ", "    ")},`),
    ")",
    `print(reply.${result})`,
  ];
}

function withUrllib({ path, body }, key) {
  return [
    "import json",
    key && "import os",
    "from urllib.request import Request, urlopen",
    "",
    `url = ${JSON.stringify(BASE_URL + path)}`,
    `body = ${literal(body, "", "    ")}`,
    'headers = {"Content-Type": "application/json"}',
    key && `headers["Authorization"] = "Bearer " + ${key}`,
    "request = Request(url, json.dumps(body).encode(), headers)",
    "print(json.load(urlopen(request)))",
  ];
}
