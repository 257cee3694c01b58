// Markdown to DOM nodes. marked only finds the structure: its HTML is never asked for.

import { copyButton, html } from "./dom.js";
import { Marked } from "./marked.js";

const nothing = () => undefined;
const marked = new Marked({ gfm: true, breaks: true, tokenizer: { html: nothing, tag: nothing } }); // tags are words
const LINKED = ["http:", "https:", "mailto:"];
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

/** Shows a text that grows. Blocks that have not changed stay, and so does a selection in them. */
export class Markdown {
  node = html("div", { class: "prose" });
  #keys = []; // of the children

  show(text) {
    try {
      const tokens = marked.lexer(text);
      const numDefinitions = Object.keys(tokens.links).length; // a late one changes the links before it
      const blocks = tokens.filter(({ type }) => type !== "space" && type !== "def");
      const keys = blocks.map(({ raw }) => `${numDefinitions} ${raw}`);
      let numKept = 0;
      while (numKept < keys.length && keys[numKept] === this.#keys[numKept]) numKept += 1;
      const fresh = blocks.slice(numKept).map((block) => html("div", { dir: "auto" }, render(block)));
      while (this.node.children.length > numKept) this.node.lastChild.remove();
      for (const block of fresh) this.node.append(block);
      this.#keys = keys;
    } catch {
      this.showPlain(text); // it nests deeper than the stack
    }
  }

  showPlain(text) {
    this.node.replaceChildren(html("div", { class: "plain", dir: "auto" }, text));
    this.#keys = [];
  }
}

const inside = (token) => token.tokens.flatMap(render);
const unescape = (text) => text.replace(/&(amp|lt|gt|quot|apos|nbsp);/g, (_, name) => ENTITIES[name]);

function render(token) {
  switch (token.type) {
    case "paragraph":
      return html("p", {}, inside(token));
    case "heading": // below the page's own two levels
      return html(`h${Math.min(6, token.depth + 2)}`, {}, inside(token));
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return html(token.type, {}, inside(token));
    case "hr":
    case "br":
      return html(token.type, {});
    case "list": {
      const items = token.items.map((item) => html("li", {}, inside(item)));
      return token.ordered ? html("ol", { start: token.start }, items) : html("ul", {}, items);
    }
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table":
      return table(token);
    case "code":
      return codeBlock(token);
    case "codespan":
      return html("code", {}, token.text);
    case "link":
      return token.autolink ? link(token.href, [token.text]) : link(unescape(token.href), inside(token));
    case "image": // loading it would tell its host whatever the model put in the address
      return link(unescape(token.href), [`[image${token.text ? `: ${token.text}` : ""}]`]);
    case "text":
      return token.tokens ? inside(token) : unescape(token.text);
    case "escape":
      return token.text;
    case "space":
    case "def":
      return [];
    default:
      return token.raw;
  }
}

function link(address, children) {
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!LINKED.includes(url?.protocol)) return children;
  return html("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function table({ header, rows }) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, { class: cell.align }, inside(cell))));
  const body = html("tbody", {}, rows.map((cells) => row("td", cells)));
  return html("div", { class: "table", tabindex: 0 }, html("table", {}, html("thead", {}, row("th", header)), body));
}

function codeBlock({ lang, text }) {
  const language = html("span", {}, lang?.split(/\s/)[0]);
  const head = html("div", { class: "code-head" }, language, copyButton("Copy the code", () => text));
  return html("div", { class: "code" }, head, html("pre", { tabindex: 0 }, text));
}
